from skerry.quantization import quantize_model
from skerry.quantization.exports import checked_request
from skerry.quantization.method import Method


def quantize_fast(model, out, scheme, threads=None, **request):
    """Of a model that is already open."""
    return quantize_model(model, checked_request(out, scheme, **request), Method("fast"), threads, progress=False)
