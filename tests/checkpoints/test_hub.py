import re
import signal
import struct
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

import skerry
from skerry.api.housekeeping import clear_cache
from skerry.checkpoints import hub_client, open_checkpoint
from skerry.checkpoints.gguf_names import choose_model, gguf_models
from skerry.checkpoints.hub import fetch_companions
from skerry.errors import SkerryError
from skerry.layouts import check_quantization
from tests.checkpoints.files import (
    ARRAYS,
    INDEX,
    SHARDS,
    as_bytes,
    contents,
    key,
    raw_gguf,
    save_gguf,
    sharded_model,
    string,
    tensor,
)
from tests.checkpoints.hub_server import REPOSITORY, Hub
from tests.processes import modules_after, python, started
from tests.waiting import PATIENCE

TEXT = {
    "tokenizer.json": b'{"a": 1}',
    "chat_template.jinja": b"hi",
    "generation_config.json": b"{}",
    "additional_chat_templates/tool_use.jinja": b"tools",
}
UNNEEDED = dict.fromkeys(["vocab.json", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], b"x")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Points the client, here and in child processes, at a loopback hub and an empty cache."""
    with Hub() as server:
        server.files = sharded_model() | TEXT | UNNEEDED
        for name, value in {
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("SKERRY_CACHE", str(tmp_path / "skerry"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.chdir(tmp_path)
        yield server


def test_downloads_only_what_is_needed_config_first_and_weights_last(hub):
    seen = []
    checkpoint = open_checkpoint(REPOSITORY, lambda config: seen.append((config, hub.downloads.copy())))
    assert seen == [({"model_type": "llama"}, ["config.json"])]
    assert sorted(hub.downloads) == sorted(sharded_model() | TEXT)
    assert hub.downloads[-2:] == list(SHARDS.values())
    assert contents(checkpoint) == as_bytes(ARRAYS)
    assert huggingface_hub.try_to_load_from_cache(REPOSITORY, "config.json") == str(checkpoint.path / "config.json")


def test_refused_config_stops_the_download(hub):
    def refuse(config):
        raise SkerryError(f"no {config['model_type']}")

    with pytest.raises(SkerryError, match=r"^no llama$"):
        open_checkpoint(REPOSITORY, refuse)
    assert hub.downloads == ["config.json"]


def test_downloaded_model_opens_without_the_network_or_slow_imports(hub):
    open_checkpoint(REPOSITORY)
    hub.requests.clear()
    modules = modules_after(f"import skerry.checkpoints as c; c.open_checkpoint({REPOSITORY!r})")
    assert not hub.requests
    assert not {"gguf", "filelock", "huggingface_hub.file_download"} & modules


def test_a_tag_on_a_downloaded_folder_points_to_scheme_without_the_hub_too(hub):
    open_checkpoint(REPOSITORY)
    hub.unreachable = True
    with pytest.raises(SkerryError, match=r"has no GGUF files.*--scheme"):
        open_checkpoint(f"{REPOSITORY}:Q4_K_M")


@pytest.mark.parametrize("name", [SHARDS["b"], INDEX, "chat_template.jinja"])
def test_file_lost_from_the_cache_is_fetched_again(hub, name):
    lost = open_checkpoint(REPOSITORY).path / name
    lost.resolve().unlink()
    hub.unreachable = True
    with pytest.raises(SkerryError, match="not fully downloaded"):
        open_checkpoint(REPOSITORY)
    hub.unreachable, hub.downloads = False, []
    assert contents(open_checkpoint(REPOSITORY)) == as_bytes(ARRAYS)
    assert hub.downloads == [name]


def test_another_programs_download_serves_offline_and_is_completed_online(hub):
    for name in sharded_model():
        huggingface_hub.hf_hub_download(REPOSITORY, name)
    hub.unreachable = True
    assert contents(open_checkpoint(REPOSITORY)) == as_bytes(ARRAYS)
    hub.unreachable, hub.downloads = False, []
    open_checkpoint(REPOSITORY)
    assert sorted(hub.downloads) == sorted(TEXT)


def test_follows_an_update_made_with_the_client(hub):
    open_checkpoint(REPOSITORY)
    hub.commit, hub.files["config.json"] = "b" * 40, b'{"model_type": "newer"}'
    huggingface_hub.hf_hub_download(REPOSITORY, "config.json")
    assert open_checkpoint(REPOSITORY).metadata == {"model_type": "newer"}


@pytest.fixture(params=["refuses", "hangs", "switched off"])
def cut_off(request, hub, monkeypatch):
    def cut():
        hub.requests.clear()
        if request.param == "refuses":
            hub.server_close()
        elif request.param == "hangs":
            hub.hangs = True
            monkeypatch.setattr(hub_client, "_BRIEF_SECONDS", 0.05)
        else:
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    return cut


def test_an_update_that_another_program_began_does_not_cost_the_copy_that_works(hub, cut_off):
    earlier = open_checkpoint(REPOSITORY).path
    hub.commit = "b" * 40
    huggingface_hub.hf_hub_download(REPOSITORY, "tokenizer.json")
    cut_off()
    assert open_checkpoint(REPOSITORY).path == earlier


def test_a_download_outlives_skerrys_own_cache(cut_off):
    path = open_checkpoint(REPOSITORY).path
    assert clear_cache("hub")[0] > 0
    cut_off()
    assert open_checkpoint(REPOSITORY).path == path


def test_a_licence_that_cannot_be_fetched_is_not_tried_again_and_again(hub, cut_off):
    hub.files["LICENSE"] = b"terms"
    snapshot = open_checkpoint(REPOSITORY).path
    cut_off()
    with mock.patch.object(huggingface_hub, "hf_hub_download") as download, pytest.raises(SkerryError):
        fetch_companions(REPOSITORY, snapshot)
    assert not download.called


def test_a_hub_that_hangs_is_given_up_on_after_the_clients_own_timeout(hub, monkeypatch):
    hub.hangs = True
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    with pytest.raises(SkerryError, match=r"cannot be reached \(.*timed out"):
        open_checkpoint(REPOSITORY)


def test_a_whole_snapshot_of_the_clients_needs_no_request_and_part_of_one_is_not_taken_for_whole(hub):
    huggingface_hub.snapshot_download(REPOSITORY, ignore_patterns="generation_config.json", max_workers=1)
    hub.unreachable = True
    with pytest.raises(SkerryError, match="not fully downloaded"):
        open_checkpoint(REPOSITORY)
    hub.unreachable = False
    huggingface_hub.snapshot_download(REPOSITORY, max_workers=1)
    hub.requests.clear()
    assert contents(open_checkpoint(REPOSITORY)) == as_bytes(ARRAYS)
    assert not hub.requests


@pytest.mark.parametrize("damaged", ["skerry/hub/*", "hub/*/refs/main"])
def test_damaged_notes_of_a_download_are_made_again(hub, tmp_path, damaged):
    path = open_checkpoint(REPOSITORY).path
    (note,) = tmp_path.glob(damaged)
    whole = note.read_bytes()
    note.write_bytes(whole[:20] + b"\xff" + whole[21:])
    assert open_checkpoint(REPOSITORY).path == path and note.read_bytes() == whole


@pytest.mark.parametrize("branch", ["gptq-4bit", "refs/pr/1"])
def test_each_revision_is_its_own_model(hub, branch):
    hub.others[branch] = "c" * 40, hub.files | {"config.json": b'{"model_type": "other"}'}
    sources = {"": "llama", f"@{branch}": "other", f"@{'c' * 40}": "other", "@main": "llama"}
    for hub.unreachable in (False, True):
        for ending, kind in sources.items():
            assert open_checkpoint(REPOSITORY + ending).metadata == {"model_type": kind}
    assert huggingface_hub.try_to_load_from_cache(REPOSITORY, "config.json", revision=branch)
    (open_checkpoint(REPOSITORY).path / "config.json").unlink()
    with pytest.raises(SkerryError, match="not fully downloaded"):
        open_checkpoint(REPOSITORY)


def test_a_token_opens_a_private_model_and_goes_to_no_other_server(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    hub.token, hub.files = "made-up", {"m-Q8_0.gguf": raw_gguf()}
    monkeypatch.setenv("HF_TOKEN", "expired-secret")
    with pytest.raises(SkerryError, match="token may have expired") as caught:
        open_checkpoint(f"{REPOSITORY}:Q8_0")
    assert "secret" not in str(caught.value)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    with Hub() as hub.storage:
        hub.storage.files = hub.files
        open_checkpoint(f"{REPOSITORY}:Q8_0")
    assert hub.storage.ranges and hub.storage.downloads and hub.storage.authorizations == {None}


def test_hf_home_moves_the_downloads(tmp_path):
    program = f"import skerry.checkpoints as c; print(c.open_checkpoint({REPOSITORY!r}).path)"
    done = python("-c", program, env={"HF_HUB_CACHE": None})
    assert Path(done.stdout.strip()) == tmp_path / "home/hub/models--org--model/snapshots" / ("a" * 40)


@pytest.mark.parametrize(
    "link",
    [
        "hf.co/org/model:Q8_0",
        "hf://org/model@main/m-Q8_0.gguf",
        "https://huggingface.co/org/model/blob/main/m-Q8_0.gguf",
        "https://huggingface.co/org/model/resolve/main/m-Q8_0.gguf?download=true",
    ],
)
def test_a_link_names_its_gguf_file(hub, link):
    hub.files = dict.fromkeys(("m-Q8_0.gguf", "m-F16.gguf"), raw_gguf())
    assert open_checkpoint(link).path.name == "m-Q8_0.gguf"


@pytest.mark.parametrize("source", ["https://example.invalid/org/model", "hf://datasets/org/model", "org/model@../x"])
def test_what_names_no_model_on_the_hub_makes_no_request(hub, source):
    with pytest.raises(SkerryError, match=r"is not (a link to a model|the name of a branch)"):
        open_checkpoint(source)
    assert not hub.requests


@pytest.mark.posix
def test_ctrl_c_ends_a_stalled_download_and_the_rerun_completes_it(hub):
    hub.stall_on = SHARDS["b"]
    program = f"import skerry.checkpoints as c; c.open_checkpoint({REPOSITORY!r})"
    with started("-c", program, env={"HF_HUB_DOWNLOAD_TIMEOUT": 10 * PATIENCE}) as child:
        assert hub.stalled.wait(PATIENCE)
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=PATIENCE)[0] == ""  # while the server still holds the connection open
        assert child.returncode == -signal.SIGINT
    hub.stall_on, hub.downloads = None, []
    assert contents(open_checkpoint(REPOSITORY)) == as_bytes(ARRAYS)
    assert hub.downloads == [SHARDS["b"]]


def test_each_failure_has_its_own_message(hub, monkeypatch, tmp_path):
    def refusal(source=REPOSITORY):
        with pytest.raises(SkerryError) as caught:
            open_checkpoint(source)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    assert "Check the spelling" in refusal("org/modle")
    assert "Check the spelling" in refusal("org/mo--del")
    assert "no such branch" in refusal(f"{REPOSITORY}@v9")
    hub.token = "private"
    assert "if the model is private" in refusal()
    hub.token = None
    assert "has no GGUF files" in refusal(f"{REPOSITORY}:Q4_K_M")
    del hub.files[SHARDS["b"]]
    assert f"lacks its shard {SHARDS['b']}" in refusal()
    hub.files[INDEX], hub.commit = b'{"weight_map": {"a": "../a"}}', "b" * 40
    assert "outside its folder" in refusal()
    hub.commit, hub.gated = "c" * 40, True
    assert "is gated" in refusal()
    hub.gated = False
    hub.files["config.json"] += b" "
    with mock.patch("huggingface_hub.file_download.http_get", side_effect=OSError(28, "No space left on device")):
        assert "No space left on device. Make room" in refusal()
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file" / "hub"))
    assert "set HF_HUB_CACHE" in refusal()
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b"x"}
    assert "pickled" in refusal()
    hub.unreachable = True
    assert "cannot be reached" in refusal()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal()


@pytest.mark.parametrize(
    "source",
    ["./a/b", "../a", "/absent/b", "~/absent", "~absent/b", "a/b/c", "a/m.gguf", "m", "models/m", "a b/c", Path("a/b")],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, source):
    Path("models").mkdir()
    with pytest.raises(SkerryError, match=f"No such file or folder: {re.escape(str(source))}"):
        open_checkpoint(source)
    assert not hub.requests


@pytest.mark.parametrize("link", ["hf://{}", "hf.co/{}", "https://huggingface.co/{}/", "huggingface.co/{}/tree/main"])
def test_a_prefix_names_the_hub_even_beside_a_local_folder(link):
    Path("org").mkdir()
    assert contents(open_checkpoint(link.format(REPOSITORY))) == as_bytes(ARRAYS)


def test_gguf_repository(hub):
    Path("Q4_K_M").mkdir()
    written = save_gguf(Path("Q4_K_M/m-Q4_K_M.gguf"), split_max_tensors=6)
    shards = {path.as_posix(): path.read_bytes() for path in sorted(Path("Q4_K_M").iterdir())}
    hub.files = {**shards, "m-Q8_0.gguf": raw_gguf(), "mmproj-Q4_K_M.gguf": b"x", "config.json": b"{}"}
    for source in (REPOSITORY, f"{REPOSITORY}:Q4_K"):
        with pytest.raises(SkerryError, match=r"Available: Q4_K_M, Q8_0\.$"):
            open_checkpoint(source)
    assert contents(open_checkpoint(f"{REPOSITORY}:q4_k_m")) == as_bytes(written)
    assert hub.downloads == list(shards)

    hub.commit, hub.files["m-F16.gguf"] = "b" * 40, raw_gguf()
    assert open_checkpoint(f"{REPOSITORY}:F16").path.name == "m-F16.gguf"
    hub.requests.clear()
    assert contents(open_checkpoint(f"{REPOSITORY}:Q4_K_M")) == as_bytes(written)
    assert not hub.requests


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_type_in_any_shard_is_refused_before_the_download(hub, honours_ranges):
    words = key(b"words", 9, struct.pack("<IQ", 8, 30_000) + string(b"w" * 93) * 30_000)  # takes several requests
    hub.honours_ranges = honours_ranges
    hub.files = {
        "m-IQ1_S-00001-of-00002.gguf": raw_gguf([words], [tensor(dimensions=(256,), kind=19)]) + bytes(16 << 20),
        "m-IQ1_S-00002-of-00002.gguf": raw_gguf(tensors=[tensor(dimensions=(256,), kind=34)]),
    }
    with pytest.raises(SkerryError, match=r"^org.model.m-IQ1_S-00002-of-00002.gguf stores tensor 'w' as TQ1_0"):
        open_checkpoint(f"{REPOSITORY}:IQ1_S")
    assert not hub.downloads
    assert sum(size for _, size in hub.ranges) < 5 << 20


def test_a_caller_refuses_gguf_metadata_before_the_download(hub):
    def refuse(metadata, origin):
        raise SkerryError(f"{origin}: no {metadata['general.architecture']}")

    hub.files = {"m-Q8_0.gguf": raw_gguf([key(b"general.architecture", 8, string(b"rwkv7"))])}
    with pytest.raises(SkerryError, match=r"^org/model/m-Q8_0.gguf: no rwkv7$"):
        open_checkpoint(f"{REPOSITORY}:Q8_0", check_metadata=refuse)
    assert not hub.downloads


def test_loading_refuses_an_unknown_architecture_before_the_download(hub):
    hub.files = {"m-Q8_0.gguf": raw_gguf(tensors=[tensor()])}
    with pytest.raises(SkerryError, match=r"general\.architecture is not set"):
        skerry.load(f"{REPOSITORY}:Q8_0")
    assert not hub.downloads


def test_a_header_that_cannot_be_fetched_says_why(hub):
    hub.files = {"m-Q8_0.gguf": raw_gguf(tensors=[tensor()])[:30]}
    with pytest.raises(SkerryError, match="truncated"):
        open_checkpoint(f"{REPOSITORY}:Q8_0")
    hub.gated = True
    with pytest.raises(SkerryError, match="is gated"):
        open_checkpoint(f"{REPOSITORY}:Q8_0")


def test_modelopt_is_refused_before_the_weights_though_its_config_says_nothing(hub):
    hub.files["hf_quant_config.json"] = b'{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}'
    with pytest.raises(SkerryError, match="the quantization method modelopt is not supported"):
        open_checkpoint(REPOSITORY, lambda config: check_quantization(config, "config.json"))
    assert hub.downloads == ["config.json", "hf_quant_config.json"]


def test_settings_beside_the_config_are_checked_before_the_weights(hub):
    seen = []
    hub.files |= {"quantize_config.json": b'{"bits": 4}', "tiktoken.model": b"IQ== 0"}
    del hub.files["tokenizer.json"]
    checkpoint = open_checkpoint(REPOSITORY, lambda config: seen.append((config, hub.downloads.copy())))
    assert seen == [(checkpoint.metadata, ["config.json", "quantize_config.json"])]
    assert checkpoint.metadata["quantization_config"] == {"quant_method": "gptq", "bits": 4}
    assert "tiktoken.model" in hub.downloads


MODELS = gguf_models(
    f"{stem}.gguf"
    for stem in (
        *("Qwen3-Q4_K", "Qwen3-Q4_K_M", "Qwen3-UD-Q4_K_M", "Qwen3-UD-Q2_K_XL", "Qwen3-IQ4_XS", "Qwen3-BF16"),
        *("qwen3.f16", "qwen3_q5_0", "a-Q8_0", "b-Q8_0", "mmproj-F32", "Qwen3-tiny"),
        *("UD-IQ2_XXS/Qwen3-UD-IQ2_XXS-00001-of-00002", "Qwen3-IQ2_XS", "Qwen3.i1-IQ1_S", "Qwen3-MXFP4_MOE"),
        *("Qwen3-Q3_K_M-imatrix", "Qwen3-BF16-imatrix", "Qwen3-tiny.imatrix"),
    )
)


@pytest.mark.parametrize(
    ("tag", "stem"),
    [
        ("Q4_K", "Qwen3-Q4_K"),
        ("q4_k_m", "Qwen3-Q4_K_M"),
        ("UD-Q4_K_M", "Qwen3-UD-Q4_K_M"),
        ("Q2_K_XL", "Qwen3-UD-Q2_K_XL"),
        ("F16", "qwen3.f16"),
        ("Q5_0", "qwen3_q5_0"),
        ("b-Q8_0.gguf", "b-Q8_0"),
        ("tiny", "Qwen3-tiny"),
        ("UD-IQ2_XXS", "UD-IQ2_XXS/Qwen3-UD-IQ2_XXS-00001-of-00002"),
        ("iq2_xxs", "UD-IQ2_XXS/Qwen3-UD-IQ2_XXS-00001-of-00002"),
        ("i1-IQ1_S", "Qwen3.i1-IQ1_S"),
        ("MXFP4_MOE", "Qwen3-MXFP4_MOE"),
        ("Q3_K_M", "Qwen3-Q3_K_M-imatrix"),
        ("BF16", "Qwen3-BF16"),
    ],
)
def test_tag_picks_its_file(tag, stem):
    assert choose_model(REPOSITORY, MODELS, tag) == f"{stem}.gguf"


@pytest.mark.parametrize(
    ("tag", "message"),
    [("Q2_K", "no GGUF"), ("Q4_XS", "no GGUF"), ("F32", "no GGUF"), ("Q8_0", "several.*a-Q8_0.gguf, b-Q8_0.gguf")],
)
def test_tag_does_not_guess(tag, message):
    with pytest.raises(SkerryError, match=message):
        choose_model(REPOSITORY, MODELS, tag)


def test_the_card_and_licence_are_fetched_only_for_an_export_and_only_once(hub):
    hub.files |= {name: name.encode() for name in ("README.md", "LICENSE", "onnx/LICENSE", "train.py")}
    snapshot = open_checkpoint(REPOSITORY).path
    earlier = len(hub.downloads)
    for _ in range(2):
        fetch_companions(REPOSITORY, snapshot)
    assert hub.downloads[earlier:] == ["LICENSE", "README.md", "vocab.json"]
    assert (snapshot / "LICENSE").read_bytes() == b"LICENSE"
