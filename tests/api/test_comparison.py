import json
import shutil
from dataclasses import asdict
from itertools import combinations
from unittest import mock

import pytest
from matplotlib.image import imread

import skerry
from skerry import SkerryError
from skerry.api.load_options import LoadOptions
from skerry.api.measuring import comparison
from skerry.api.measuring.evaluation import evaluate
from skerry.api.measuring.plotting import Point, draw_divergence
from skerry.api.model import Model
from tests.api.test_measuring import TEXT
from tests.api.tiny_chat import save_chat_model
from tests.cli.support import invoke


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    (folder / "text").write_text(TEXT, encoding="utf-8")
    save_chat_model(folder / "other $x^$", seed=1)
    skerry.quantize(tiny.folder, folder / "q8.gguf", scheme="Q8_0", effort="fast")
    return folder / "text", [folder / "q8.gguf", folder / "other $x^$"]


def test_each_model_gets_its_own_result_and_the_reference_runs_once(tiny, model, files, monkeypatch):
    text, paths = files
    monkeypatch.setattr(comparison, "_SPOOL_BYTES", 200 * 4 * model.vocabulary)  # two windows of the four
    with mock.patch.object(Model, "stream_logits", autospec=True, side_effect=Model.stream_logits) as passes:
        results = comparison.compare(paths, text, tiny.folder, LoadOptions(threads=1), window=100).models
    assert passes.call_count == 3 * 4
    for path, result in zip(paths, results, strict=True):
        with skerry.load(path, threads=1) as alone:
            assert result.evaluation == evaluate(alone, text, model, window=100)


def test_the_command_prints_a_row_for_each_model_and_draws_them(tiny, model, files, tmp_path):
    text, paths = files
    request, plot = ["--text", text, "--against", tiny.folder, "--threads", 1], tmp_path / "plot.PNG"
    results = json.loads(invoke("eval", *paths, *request, "--json", "--plot", plot))
    assert [result.pop("model") for result in results] == ["q8", "other $x^$"]
    assert results[0].pop("weight_bytes") == json.loads(invoke("inspect", paths[0], "--json"))["weight_bytes"]
    assert imread(plot).shape[:2] == (900, 1440)
    assert f"{results[1]['kl_divergence']:.6f}" in invoke("eval", *paths, *request).splitlines()[2]
    assert json.loads(invoke("eval", paths[0], *request, "--json", "--plot", plot, "--force")) == results[0]

    twin = shutil.copytree(tiny.folder, tmp_path / tiny.folder.name)
    alone = json.loads(invoke("eval", tiny.folder, twin, "--text", text, "--json"))[1]
    assert alone.items() >= {"model": str(twin), **asdict(evaluate(model, text))}.items()


def test_a_plot_is_refused_before_any_model_is_opened(files, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    for message, name, *more in (
        ("--against", "new.png"),
        (r"\.svg", "new.gguf", "--against", "./absent"),
        ("--force", "mine.png", "--against", "./absent"),
        ("does not exist", "absent/new.png", "--against", "./absent"),
    ):
        with pytest.raises(SkerryError, match=message):
            invoke("eval", "./absent", "--text", files[0], "--plot", tmp_path / name, *more)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(("least", "scale"), [(0.01, "log"), (0, "linear")])
def test_every_point_is_drawn_and_labels_stay_apart(least, scale):
    ours = [Point(800 << 20, least, "Q5_K_M"), Point(500 << 20, 0.2, "Q2_K")]
    (axes,) = draw_divergence({"ours": ours, "theirs": [Point(500 << 20, 0.201, "Q2_K")]}, "Title").axes
    assert axes.lines[0].get_xydata().tolist() == [[500, 0.2], [800, least]]
    assert (axes.get_yscale(), [text.get_text() for text in axes.get_legend().texts]) == (scale, ["ours", "theirs"])
    boxes = [text.get_window_extent() for text in axes.texts if text.get_text()]
    assert len(boxes) == 3 and not any(one.overlaps(other) for one, other in combinations(boxes, 2))
