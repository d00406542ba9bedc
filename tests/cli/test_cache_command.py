import pytest
from filelock import FileLock

import skerry
from tests.cli.support import invoke


def test_the_cache_is_listed_and_cleared_but_for_what_is_in_use_or_not_skerrys(tiny, tmp_path, monkeypatch):
    skerry.quantize(tiny.folder, tmp_path / "warm.gguf", scheme="Q8_0", calibration_tokens=64, progress=False)
    monkeypatch.setenv("SKERRY_CACHE", str(cache := tmp_path / "data"))
    assert invoke("cache") == ""
    foreign = [cache / "models" / "mine" / "weights.gguf", cache / "kernels" / "notes.txt", cache / "thesis.txt"]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("the user's own")
    skerry.quantize(tiny.folder, tmp_path / "out.gguf", scheme="Q8_0", calibration_tokens=64, progress=False)
    skerry.load(tiny.folder, scheme="Q8_0").close()
    (statistics,) = (cache / "statistics").iterdir()
    assert statistics.name in invoke("cache")
    assert "-Q8_0-" in invoke("cache")
    assert "mine" not in invoke("cache")
    with pytest.raises(skerry.SkerryError, match="Did you mean statistics"):
        invoke("cache", "--clear", "statistic")
    with FileLock(statistics / "lock"):
        invoke("cache", "--clear", "all")
    assert [line.split()[0] for line in invoke("cache").splitlines()] == ["statistics"]
    invoke("cache", "--clear", statistics.name)
    assert {path for path in cache.rglob("*") if path.is_file()} == set(foreign)
