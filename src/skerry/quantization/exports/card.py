"""The model card of a quantized model."""

import re
from collections.abc import Mapping

import yaml

from skerry.models import Model
from skerry.quantization.exports.lineage import HUB, read_lineage
from skerry.quantization.exports.output import Recipe, Written
from skerry.quantization.source import source_name

# Whatever could begin a link, a tag, an entity, emphasis, code, mathematics or a table's cell.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def card_text(model: Model, format: str, written: Written, recipe: Recipe, measured: Mapping[str, str]) -> str:
    lineage, name = read_lineage(model.checkpoint), _plain(source_name(model.checkpoint))
    fields = {
        "license": lineage.license,
        "license_name": lineage.license_name,
        "license_link": lineage.license_link,
        "base_model": lineage.repository,
        "base_model_relation": lineage.repository and "quantized",
        "pipeline_tag": "text-generation",
        "tags": [format, "skerry"],
    }
    front = yaml.safe_dump({key: value for key, value in fields.items() if value}, sort_keys=False, allow_unicode=True)
    bits = 8 * written.size / sum(weight.size for weight in model.decoder.weights)
    steps = {
        "format": format,
        "scheme": recipe.scheme or "a measured mix",
        **{key.replace("_", " "): value for key, value in recipe.settings.items()},
        "size": f"{written.size:,} bytes, {bits:.2f} bits a weight",
        "tensors": ", ".join(f"{count} {kind}" for kind, count in written.formats.items()),
    }
    source = f"[{name}]({HUB}{lineage.repository})" if lineage.repository else name
    sections = (
        f"---\n{front}---",
        f"# {name}, {_plain(recipe.scheme or f'{bits:.2f} bits')}",
        f"This is {source}, quantized with Skerry. The original model's licence and limits apply.",
        "## Recipe",
        _table("setting", steps),
        "## Divergence from the original",
        _table("measure", measured) if measured else "Not measured.",
    )
    return "\n\n".join(sections) + "\n"


def _table(heading: str, rows: Mapping[str, object]) -> str:
    lines = (f"| {_plain(key)} | {_plain(str(value))} |" for key, value in rows.items())
    return "\n".join((f"| {heading} | value |", "|---|---|", *lines))


def _plain(text: str) -> str:
    """Markdown that shows `text` as it is, on one line."""
    return _MARKUP.sub(lambda found: f"\\{found[0]}", "".join(c if c.isprintable() else " " for c in text))
