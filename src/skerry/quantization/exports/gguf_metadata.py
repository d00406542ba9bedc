"""The metadata of a quantized GGUF file."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import gguf

from skerry import text
from skerry.checkpoints.gguf_writer import typed_metadata
from skerry.formats import Format
from skerry.models import Model
from skerry.quantization.exports.lineage import HUB, read_lineage
from skerry.quantization.source import source_name
from skerry.user_files import readable
from skerry.weights import Weight

_NOT_INHERITED = ("quantize.", "general.quantized_by", "general.uuid")  # these are about the source's own rounding
_RECIPE = "quantize.skerry."
_General, _Type = gguf.Keys.General, gguf.GGUFValueType


def model_metadata(model: Model) -> dict[str, gguf.GGUFValue]:
    checkpoint = model.checkpoint
    if checkpoint.kind == "gguf":
        inherited = typed_metadata(checkpoint).items()
        metadata = {key: value for key, value in inherited if not key.startswith(_NOT_INHERITED)}
        _drop_prediction_layers(metadata, len(model.decoder.blocks))
    else:
        metadata = model.gguf_metadata() | text.gguf_metadata(checkpoint, model.decoder.vocabulary) | _lineage(model)
    metadata.setdefault(_General.NAME, _entry(source_name(checkpoint)))
    return metadata


def recipe_metadata(
    formats: Mapping[Weight, Format], scheme: str | None, settings: Mapping[str, str | int | float]
) -> dict[str, gguf.GGUFValue]:
    return {
        _General.FILE_TYPE: gguf.GGUFValue(int(_file_type(scheme or _commonest(formats))), _Type.UINT32),
        _General.QUANTIZATION_VERSION: gguf.GGUFValue(gguf.GGML_QUANT_VERSION, _Type.UINT32),
        **{_RECIPE + key: _entry(value) for key, value in settings.items() if value != ""},
    }


def _entry(value: str | int | float) -> gguf.GGUFValue:
    if isinstance(value, int):
        return gguf.GGUFValue(int(value), _Type.INT64)
    if isinstance(value, float):
        return gguf.GGUFValue(value, _Type.FLOAT64)
    return gguf.GGUFValue(readable(str(value)), _Type.STRING)


def _commonest(formats: Mapping[Weight, Format]) -> str:
    values: Counter[str] = Counter()
    for weight, format in formats.items():
        values[format.name] += weight.size
    return values.most_common(1)[0][0]


def _file_type(name: str) -> gguf.LlamaFileType:
    """Of a scheme, or of the mix that is mostly one format. Readers only show it."""
    types = gguf.LlamaFileType.__members__
    known = (f"MOSTLY_{name}", f"MOSTLY_{name}_M", f"MOSTLY_{name}_MOE", f"ALL_{name}")
    return next((types[each] for each in known if each in types), gguf.LlamaFileType.GUESSED)


def _lineage(model: Model) -> dict[str, gguf.GGUFValue]:
    lineage = read_lineage(model.checkpoint)
    texts = {
        _General.LICENSE: lineage.license,
        _General.LICENSE_NAME: lineage.license_name,
        _General.LICENSE_LINK: lineage.license_link,
        _General.SOURCE_REPO_URL: lineage.repository and HUB + lineage.repository,
    }
    bases = lineage.base_models or ((lineage.repository,) if lineage.repository else ())
    for number, base in enumerate(bases):
        keys = (_General.BASE_MODEL_ORGANIZATION, _General.BASE_MODEL_NAME, _General.BASE_MODEL_REPO_URL)
        texts |= zip((key.format(id=number) for key in keys), (*base.split("/"), HUB + base), strict=True)
    count = {_General.BASE_MODEL_COUNT: gguf.GGUFValue(len(bases), _Type.UINT32)} if bases else {}
    return count | {key: _entry(value) for key, value in texts.items() if value}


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
