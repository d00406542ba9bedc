"""What the whole process holds beside a model's weights and cache. The constants were measured on Linux."""

from skerry.backends.cpu import footprint as cpu
from skerry.backends.cpu.pool import least_pool_bytes
from skerry.engine.logprobs import ranking_kernel
from skerry.engine.sampler import batch_kernel, sampling_kernel
from skerry.executor import LOGITS_HELD, STEP_OUTPUTS
from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.machine import drop_code_pages
from skerry.planning.placement import Footprint
from skerry.planning.placement.capacity import LOGITS_SHARE, STEP_TOKENS
from skerry.weights import Weight

_PROCESS_BYTES = 132 << 20  # Python, the libraries, the server, and what compiling kernels leaves behind
_LOADING_BYTES = 80 << 20  # LLVM's code and a piece of the file, which are let go before the first step
_TOKENIZING_BYTES = 8 << 20
_TOKENIZER_BYTES, _GRAMMAR_BYTES = 650, 450  # for each token of the vocabulary
_PART_BYTES = 3 << 10  # the Python objects that describe a matrix in its file
_THREAD_BYTES = 1 << 20  # a stack, and what kernels use of a workspace
_LEAST_OUTPUTS = 8


def host_footprint(decoder: Decoder, threads: int, memory: int | None) -> Footprint:
    weights, routed, row = decoder.weights, find(decoder, RoutedExperts), LOGITS_HELD * 4 * decoder.vocabulary
    outputs = STEP_OUTPUTS if memory is None else min(max(memory // LOGITS_SHARE // row, _LEAST_OUTPUTS), STEP_OUTPUTS)
    experts = set(find(tuple(layer.experts for layer in routed), Weight))
    others = [weight for weight in weights if weight not in experts and not weight.stays_in_file]
    always = (
        _PROCESS_BYTES
        + _TOKENIZER_BYTES * decoder.vocabulary
        + _PART_BYTES * sum(len(weight.parts) for weight in weights)
        + cpu.column_order_bytes(weights)
        + max(cpu.packed_bytes(others) - sum(weight.nbytes for weight in others), 0)
    )
    once_loaded = (
        _TOKENIZING_BYTES
        + _GRAMMAR_BYTES * decoder.vocabulary
        + _THREAD_BYTES * threads
        + STEP_TOKENS * cpu.step_bytes_per_token(decoder)
        + cpu.draft_bytes(decoder)
        + outputs * row
        + decoder.state_bytes_per_sequence  # on its way to a snapshot
    )
    return Footprint(
        always + max(once_loaded, _LOADING_BYTES),
        cpu.context_bytes_per_token(decoder, threads),
        least_pool_bytes(routed) if routed else 0,
        cpu.packed_bytes(experts) / sum(weight.nbytes for weight in experts) if experts else 1,
        outputs,
    )


def finish_compiling() -> None:
    """The last kernels are made now, so that LLVM's code, which is some 60 MiB, can leave the resident set for good."""
    sampling_kernel(None)
    batch_kernel()
    ranking_kernel()
    drop_code_pages("libllvmlite")
