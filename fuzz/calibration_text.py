"""Any bytes as a calibration file, of text or JSON Lines, give ids that the model has, or a SkerryError.

From the repository's root: python -m fuzz.calibration_text MODEL CORPUS_FOLDER -max_total_time=60
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["skerry.quantization.corpus", "skerry.text", "skerry.user_files"]):
    from skerry.api.sources import open_model
    from skerry.errors import SkerryError
    from skerry.quantization.corpus import calibration_tokens
    from skerry.text import load_text

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"up": 1}'}}
MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief"}]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "é"},
]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
RECORDS = [{"text": "One\r\ntwo 😀"}, {"messages": MESSAGES, "tools": TOOLS}, {"messages": MESSAGES[:1], "tools": "[]"}]


def main(source, corpus, *flags):
    model = open_model(source)
    text, vocabulary = load_text(model.checkpoint), model.decoder.vocabulary
    Path(corpus).mkdir(exist_ok=True)
    for number, seed in enumerate(["\ufeffPlain text,\r\n\r\nin lines.\n", *map(json.dumps, RECORDS)]):
        Path(corpus, f"seed-{number}").write_text(seed, "utf-8")
        assert calibration_tokens(text, vocabulary, 64, Path(corpus, f"seed-{number}"), 200, 0)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "calibration")

        def try_bytes(data):
            path.write_bytes(data)
            with suppress(SkerryError):
                sequences = calibration_tokens(text, vocabulary, 64, path, 200, 0)
                assert all(0 < len(ids) <= 64 and max(ids) < vocabulary for ids in sequences)

        atheris.Setup([sys.argv[0], corpus, "-timeout=5", *flags], try_bytes)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
