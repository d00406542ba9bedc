"""Run by test_limits.py. It tries each case in a JSON file under a cap on address space and processor time.

It prints the message that refused each case, or null. Anything but a SkerryError ends the process.
"""

import json
import sys
from pathlib import Path

from skerry.checkpoints import Checkpoint
from skerry.errors import SkerryError
from skerry.text import ChatTemplate, load_text, tokenizer
from skerry.text.sandbox import budget
from tests.processes import cap


def render(source):
    ChatTemplate({"default": source}, {}).render([{"role": "user", "content": "Hi"}])


def tokenize(folder):
    loaded = load_text(Checkpoint("huggingface", Path(folder), {}, {})).tokenizer
    loaded.decode(loaded.encode_shielded(loaded.shield("a <s> é " + "a" * 3000)))
    loaded.pipeline.to_str()


def refusal(action, case, seconds):
    budget.LEAST_SECONDS = tokenizer.MAX_SECONDS = seconds
    try:
        action(case)
    except SkerryError as error:
        return str(error)


if __name__ == "__main__":
    cap(AS=1 << 30, CPU=60)
    for action, case, seconds in json.loads(Path(sys.argv[1]).read_text()):
        print(json.dumps(refusal({"render": render, "tokenize": tokenize}[action], case, seconds)), flush=True)
