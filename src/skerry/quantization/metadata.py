"""The metadata of a quantized GGUF file."""

from dataclasses import replace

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
        _drop_prediction_layers(metadata, len(model.decoder.blocks))
    else:
        metadata = model.gguf_metadata() | text.gguf_metadata(checkpoint, model.decoder.vocabulary)
    metadata.setdefault(general.NAME, gguf.GGUFValue(source_name(checkpoint), kinds.STRING))
    file_type = gguf.LlamaFileType["ALL_F32" if scheme == "F32" else f"MOSTLY_{scheme}"]
    return metadata | {
        general.FILE_TYPE: gguf.GGUFValue(int(file_type), kinds.UINT32),
        general.QUANTIZATION_VERSION: gguf.GGUFValue(gguf.GGML_QUANT_VERSION, kinds.UINT32),
    }


def _drop_prediction_layers(metadata: dict[str, gguf.GGUFValue], layers: int) -> None:
    """Their tensors are not written, so the header must not count them."""
    keys, prefix = gguf.Keys.LLM, metadata[gguf.Keys.General.ARCHITECTURE].value
    if metadata.pop(keys.NEXTN_PREDICT_LAYERS.format(arch=prefix), None) is None:
        return
    count = keys.BLOCK_COUNT.format(arch=prefix)
    for key, entry in metadata.items():
        is_list = entry.type == gguf.GGUFValueType.ARRAY and key.startswith(f"{prefix}.") and ".rope." not in key
        if is_list and len(entry.value) == metadata[count].value:
            metadata[key] = replace(entry, value=entry.value[:layers])
    metadata[count] = replace(metadata[count], value=layers)
