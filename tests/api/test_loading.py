import sys

import pytest

import skerry
from skerry import SkerryError
from skerry.api.inspection import inspect
from skerry.api.placing import devices


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("kv", "q3"),
        ("device", "abacus"),
        ("device", "cuda:99"),
        ("backend", "x"),
        ("threads", 0),
        ("context", 0),
        ("scheme", "Q9"),
    ],
)
def test_a_bad_option_is_refused_before_the_model_is_looked_for(option, value):
    with pytest.raises(SkerryError, match=f"(?i){option}"):
        skerry.load("./absent.gguf", **{option: value})


@pytest.mark.parametrize(("options", "extra"), [({"backend": "torch"}, "`torch`"), ({"device": "cuda"}, "`gpu`")])
def test_a_missing_package_names_its_extra(tiny, monkeypatch, options, extra):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SkerryError, match=extra):
        skerry.load(tiny.folder, **options)


def test_the_context_is_the_models_own_or_what_memory_holds(tiny, model, monkeypatch):
    assert model.context == tiny.reference.config.max_position_embeddings
    with pytest.raises(SkerryError, match=r"513 .* 512"):
        skerry.load(tiny.folder, context=513)
    monkeypatch.setattr("skerry.planning.placement.planner.pooled", lambda share, *_: share)  # as if it were dense
    needed = inspect(tiny.folder, context=130).full_context_memory_bytes
    monkeypatch.setattr(devices, "memory_limit", lambda: needed)
    with skerry.load(tiny.folder) as cramped:
        assert cramped.context == cramped.cache_tokens == inspect(tiny.folder).context == 128
        prompts, options = [[token] * 50 for token in range(5)], {"max_tokens": 40, "seed": 0}
        assert cramped.generate_batch(prompts, **options) == model.generate_batch(prompts, **options)
    with pytest.raises(SkerryError, match=r"200 tokens .* only 128"):
        skerry.load(tiny.folder, context=200)
    monkeypatch.setattr(devices, "memory_limit", lambda: 100 << 20)
    with pytest.raises(SkerryError, match=r"MiB for its weights.* 100.0 MiB of memory"):
        skerry.load(tiny.folder)


def test_a_scheme_runs_what_quantize_writes_and_inspect_plans(tiny, tmp_path):
    out = tmp_path / "out.gguf"
    skerry.quantize(tiny.folder, out, scheme="Q8_0", effort="fast", progress=False)
    assert inspect(tiny.folder, scheme="q8_0").weights == inspect(out).weights
    with skerry.load(out) as written, skerry.load(tiny.folder, scheme="Q8_0") as cached:
        assert (written.logits("Hello") == cached.logits("Hello")).all()
    for options in ({"effort": "heroic"}, {"format": "zip"}):
        with pytest.raises(SkerryError, match="not available"):
            skerry.quantize(tiny.folder, tmp_path / "other.gguf", **options)


def test_inspect_counts_what_transformers_holds(tiny):
    sizes = {name: parameter.numel() for name, parameter in tiny.reference.named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    active = sum(sizes.values()) - sizes["model.embed_tokens.weight"] - experts * 4 // 7
    facts = inspect(tiny.folder)
    assert (facts.parameters, facts.weight_bytes) == (sum(sizes.values()), 4 * sum(sizes.values()))
    assert (facts.active_parameters, facts.bytes_read_per_token) == (active, 4 * active)
    assert facts.cache_bytes_per_token == 3 * 2 * 2 * 48 * 2


def test_an_unknown_keyword_gets_the_nearest_option():
    with pytest.raises(SkerryError, match=r"no option shceme\. Use scheme"):
        skerry.load("./absent.gguf", shceme="Q8_0")
    with pytest.raises(SkerryError, match="no option bytes"):
        skerry.quantize("./absent.gguf", "out.gguf", bytes=4)


def test_quantize_refuses_another_formats_name_and_notes_a_quantized_source(tiny, tmp_path, capsys):
    with pytest.raises(SkerryError, match="another format"):
        skerry.quantize(tiny.folder, tmp_path / "q.SafeTensors")
    skerry.quantize(tiny.folder, tmp_path / "once", scheme="Q8_0", effort="fast")
    assert "already quantized" not in capsys.readouterr().err
    skerry.quantize(tmp_path / "once", tmp_path / "twice", scheme="Q8_0", effort="fast")
    assert "already quantized" in capsys.readouterr().err
