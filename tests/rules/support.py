"""Reading rules, and running a model under them."""

import numpy as np
from safetensors.numpy import load_file

import skerry
from skerry.rules import read_rule_file
from tests.models.running import TOKENS, relative_errors

PROMPT = TOKENS[:40]


def read_rules(path, model=None):
    """Fitted to the model, or without one as they are written."""
    file = read_rule_file(path)
    return list((file.fit(model) if model else file).rules)


def logits(folder, prompt=PROMPT, **options):
    with skerry.load(folder, threads=1, **options) as model:
        return model.logits(prompt)


def distance(actual, expected):
    return np.median(relative_errors(actual, expected))


def dumped(folder, step=0):
    files = folder.glob(f"*.{step:06d}.*.safetensors")
    return {path.name.split(".", 2)[2].removesuffix(".safetensors"): load_file(path) for path in files}
