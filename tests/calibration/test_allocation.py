import itertools
import re

import numpy as np
import pytest

from skerry import SkerryError
from skerry.api.inspection import inspect
from skerry.quantization.allocation.budget import best_choices
from tests.calibration.support import divergence, quantize
from tests.quantization.models import tensors_in
from tests.tiny import save_tiny


def formats_in(path):
    return {name: format for name, (format, _) in tensors_in(path).items()}


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_fits_and_is_as_good_as_the_best_for_one_change_less_of_room(seed):
    rng = np.random.default_rng(seed)
    bits = np.array([2, 3, 3, 4, 6, 8])
    sizes = [bits * width for width in rng.integers(1, 30, 4)]
    losses = [rng.lognormal(0, 2) * 4.0**-bits * rng.uniform(0.6, 1.4, len(bits)) for _ in sizes]

    def totals(choices):
        return [sum(each[choice] for each, choice in zip(table, choices, strict=True)) for table in (sizes, losses)]

    every = np.array([totals(choices) for choices in itertools.product(range(len(bits)), repeat=4)])
    least, most = every[:, 0].min(), int(rng.integers(every[:, 0].min(), every[:, 0].max() + 50))
    size, loss = totals(best_choices(sizes, losses, int(most - least)))
    assert size <= most
    assert loss <= every[every[:, 0] <= max(least, most - 2 * max(each[0] for each in sizes)), 1].min()


def test_a_measured_mix_fills_its_size_and_beats_the_named_one_and_its_rules_give_it_again(structured, tmp_path):
    folder, reference = structured
    named = quantize(folder, tmp_path / "named.gguf", scheme="Q5_0")
    mixed = quantize(folder, tmp_path / "mixed.gguf", size=named.size, save_rules=tmp_path / "mix.yaml")
    assert 0.99 * named.size < mixed.size == mixed.path.stat().st_size <= named.size
    assert divergence(reference, mixed.path) < 0.9 * divergence(reference, named.path)
    again = quantize(folder, tmp_path / "again.gguf", rules=tmp_path / "mix.yaml")
    assert tensors_in(again.path) == tensors_in(mixed.path)
    read = inspect(mixed.path).bytes_read_per_token
    assert mixed.bytes_read_per_token == pytest.approx(read, rel=1e-3)


def test_bits_go_to_the_layer_that_the_output_depends_on(tmp_path):
    def initialize(name, tensor, generator):
        if "layers.0" in name and name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor *= 0.001

    save_tiny(tmp_path, "llama", initialize=initialize, num_hidden_layers=2)
    summary = quantize(tmp_path, tmp_path / "out.gguf", bits=6.5, effort="fast")
    assert 6.4 < summary.bits_per_weight <= 6.5
    assert summary.divergence is None
    formats = formats_in(summary.path)
    for part in ("attn_v", "attn_output", "ffn_up", "ffn_down"):
        assert formats[f"blk.0.{part}.weight"] in ("Q4_0", "IQ4_NL")
        assert formats[f"blk.1.{part}.weight"] in ("Q5_1", "Q8_0")


def test_rules_bind_the_choice_and_the_least_size_that_is_named_works(structured, tmp_path):
    (rules := tmp_path / "rules.yaml").write_text("- match: {role: expert, layers: 1}\n  format: f16\n")
    with pytest.raises(SkerryError, match=r"cannot be made as small as .* under these rules") as refusal:
        quantize(structured[0], tmp_path / "out.gguf", bits=5, rules=rules)
    assert list(tmp_path.iterdir()) == [rules]
    least = re.search(r"least is ([\d.]+ MiB)", str(refusal.value))[1]
    formats = formats_in(quantize(structured[0], tmp_path / "out.gguf", size=least, rules=rules).path)
    assert {name for name, format in formats.items() if format == "F16"} == {
        f"blk.1.ffn_{part}_exps.weight" for part in ("gate", "up", "down")
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1GiB", "scheme": "Q8_0"}, "--scheme and --size each decide"),
        ({"size": "large"}, "size must be a size"),
        ({"bits": float("nan")}, "bits must be a number"),
        ({"calibration": "absent.txt"}, "no calibration file at absent.txt"),
        ({"calibration": __file__, "effort": "fast"}, "no calibration"),
        ({"calibration_tokens": 0}, "calibration_tokens must be"),
        ({"seed": 2**64}, "seed must be"),
        ({"save_rules": __file__}, "already exists"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_looked_for(tmp_path, options, message):
    with pytest.raises(SkerryError, match=message):
        quantize(tmp_path / "absent", tmp_path / "out.gguf", **options)
