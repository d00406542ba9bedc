import numpy as np
import pytest

from skerry.quantization.tuning import tune
from tests.models.conftest import tiny  # noqa: F401
from tests.models.running import load
from tests.quantization.tuning_support import divergence, holding, rounded_plainly

TEXT = np.random.default_rng(0).integers(0, 331, (8, 24)).tolist()
TRAINING, HELD_OUT, UNSEEN = TEXT[:4], TEXT[4:6], TEXT[6:]


def tuned(decoder, rounded, folder, **options):
    def keep(weight, rows):
        return holding(weight, rounded[weight].format, rows)

    folder.mkdir(exist_ok=True)
    return tune(decoder, rounded, TRAINING, HELD_OUT, keep, folder, **{"steps": 3} | options)


@pytest.mark.parametrize(
    "variant", ["llama-biases", "granite", "deepseek-v3", "gpt-oss", "qwen3-next", "kimi-linear", "qwen4-exp"]
)
def test_tuning_lowers_the_divergence_on_unseen_text(tiny, tmp_path, variant):  # noqa: F811
    decoder = load(tiny(variant).folder).decoder
    rounded = rounded_plainly(decoder)
    result = tuned(decoder, rounded, tmp_path, devices=("cpu", "cpu"))
    assert divergence(decoder, result, UNSEEN) < divergence(decoder, rounded, UNSEEN)
