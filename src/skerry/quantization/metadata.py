"""The metadata of a quantized GGUF file."""

import gguf

from skerry import text
from skerry.checkpoints.gguf_writer import typed_metadata
from skerry.models import Model
from skerry.quantization.source import source_name

_NOT_INHERITED = "quantize."  # the importance matrix behind the source's own rounding


def output_metadata(model: Model, scheme: str) -> dict[str, gguf.GGUFValue]:
    checkpoint, general, kinds = model.checkpoint, gguf.Keys.General, gguf.GGUFValueType
    if checkpoint.kind == "gguf":
        inherited = typed_metadata(checkpoint).items()
        metadata = {key: value for key, value in inherited if not key.startswith(_NOT_INHERITED)}
    else:
        metadata = model.gguf_metadata() | text.gguf_metadata(checkpoint, model.decoder.vocabulary)
    metadata.setdefault(general.NAME, gguf.GGUFValue(source_name(checkpoint), kinds.STRING))
    file_type = gguf.LlamaFileType["ALL_F32" if scheme == "F32" else f"MOSTLY_{scheme}"]
    return metadata | {
        general.FILE_TYPE: gguf.GGUFValue(int(file_type), kinds.UINT32),
        general.QUANTIZATION_VERSION: gguf.GGUFValue(gguf.GGML_QUANT_VERSION, kinds.UINT32),
    }
