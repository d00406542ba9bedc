import os
import random
import shutil
from unittest import mock

import pytest

from skerry import SkerryError
from skerry.cache.folder import CacheFolder
from tests.engine.driving import alone, assert_every_page_is_free, read, start, submit
from tests.engine.hashing_executor import POISON

TEXT = random.Random(0).choices(range(POISON), k=3000)
ENTRY = 32 + 64  # a page of the hashing executor on disk
with_and_without_state = pytest.mark.parametrize("slots", [0, 8])


def roomy(**limits):
    return start(**{"step_tokens": 512, "context": 4096, "pages": 128} | limits)[0]


def reused(engine, prompt, count=2):
    request = submit(engine, prompt, count)
    assert read(engine, request, count) == alone(prompt, count)
    return request.reused


@with_and_without_state
def test_a_later_turn_starts_from_the_last_whole_page_that_it_shares(slots):
    engine, prompt = roomy(slots=slots), TEXT[:260]
    assert reused(engine, prompt, 150) == 0
    assert reused(engine, [*prompt, *alone(prompt, 150), 7]) == 384
    assert reused(engine, prompt) == 256
    assert reused(engine, prompt[:250] + [7] * 30) == 192  # the template has rewritten how the answer began
    assert reused(engine, prompt[:256]) == 192


def test_state_is_kept_at_intervals_and_where_prompts_have_branched():
    engine = roomy(slots=1, snapshots=9)
    prompts = [TEXT, TEXT[:2500] + [1] * 200, TEXT[:2500] + [2] * 200]
    assert [reused(engine, prompt) for prompt in prompts] == [0, 2048, 2496]


@with_and_without_state
def test_answers_to_one_prompt_compute_it_once(slots):
    engine = roomy(slots=slots)
    requests = [submit(engine, TEXT[:1290], 3, seed) for seed in range(6)]
    assert [read(engine, request, 3) for request in requests] == [alone(TEXT[:1290], 3, seed) for seed in range(6)]
    assert engine.statistics().computed_tokens == 1280 + 6 * (10 + 2)
    assert engine.statistics().cached_tokens == 5 * 1280


@with_and_without_state
def test_a_cancelled_prompt_stays_for_the_retry_and_for_those_who_waited_on_it(slots):
    engine = roomy(slots=slots)
    first, waiting = submit(engine, TEXT[:1500], 2), submit(engine, TEXT[:1500], 2)
    for request in (first, waiting):
        engine.advance([request])
        request.cancel()
    assert engine.statistics().held_pages == 0
    assert reused(engine, TEXT[:1500]) == 1024


def test_a_request_may_stay_out_of_the_tree():
    engine = roomy()
    for shares in (False, True, False):
        request = submit(engine, TEXT[:200], 1, shares=shares)
        read(engine, request, 1)
        assert request.reused == 0


def test_the_ends_of_the_least_recently_used_prompts_go_first():
    engine, (a, b, c) = roomy(cached_pages=7), (TEXT[first : first + 200] for first in range(3))
    assert [reused(engine, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 192, 0, 192, 64]
    assert engine.statistics().cached_pages == 7


def test_the_latest_sequence_may_be_kept_beyond_the_bound():
    engine = roomy(cached_pages=2, keeps_latest=True)
    assert [reused(engine, prompt) for prompt in (TEXT[:700], TEXT[:700], [1] * 70)] == [0, 640, 0]
    assert engine.statistics().cached_pages == 2


@with_and_without_state
def test_a_preempted_sequence_resumes_from_what_is_left_of_it(slots):
    engine, executor = start(step_tokens=512, context=512, pages=9, slots=slots, snapshots=9)
    prompts = [TEXT[:200], TEXT[1:261]]
    requests = [submit(engine, prompt, 60) for prompt in prompts]
    answers = [[], []]
    while len(answers[0]) < 60:
        for answer, request in zip(answers, requests, strict=True):
            answer += read(engine, request, len(request.results) or request is requests[0])
    answers[1] += read(engine, requests[1], 60 - len(answers[1]))
    assert answers == [alone(prompt, 60) for prompt in prompts]
    assert engine.statistics().preemptions == 1
    assert sum(chunk.start == 0 for step in executor.steps for chunk in step) == 2


@with_and_without_state
def test_nan_leaves_only_what_sound_sequences_use(slots, tmp_path):
    engine = roomy(slots=slots, folder=CacheFolder(tmp_path, b"", 1 << 20))
    sound = submit(engine, TEXT[:150], 20)
    read(engine, sound, 1)
    with pytest.raises(SkerryError, match="are NaN"):
        reused(engine, [*TEXT[:150], POISON, *TEXT[:1000]])
    assert read(engine, sound, 19) == alone(TEXT[:150], 20)[1:]
    assert engine.statistics().cached_pages == 2
    assert len(list(tmp_path.iterdir())) == 2 + bool(slots)
    assert_every_page_is_free(engine)


@with_and_without_state
def test_a_folder_serves_later_engines_of_the_same_identity(slots, tmp_path):
    def restarted(identity):
        return roomy(slots=slots, folder=CacheFolder(tmp_path / "new" / "prefixes", identity, 1 << 20))

    prompt = TEXT[:300]
    assert reused(restarted(b"a"), prompt, 100) == 0
    assert reused(restarted(b"b"), prompt) == 0
    assert reused(restarted(b"a"), prompt) == 256
    assert reused(restarted(b"a"), [*prompt, *alone(prompt, 100), 7]) == 384


@pytest.mark.parametrize("damage", [lambda own, _: own[:-1] + b"\xff", lambda own, _: own[:9], lambda _, other: other])
def test_a_damaged_entry_is_computed_and_saved_again(damage, tmp_path):
    reused(roomy(folder=CacheFolder(tmp_path, b"", 1 << 20)), TEXT[:300])
    _, third, _, first = sorted(tmp_path.iterdir(), key=lambda file: file.stat().st_mtime_ns)
    third.write_bytes(damage(third.read_bytes(), first.read_bytes()))
    assert [reused(roomy(folder=CacheFolder(tmp_path, b"", 1 << 20)), TEXT[:300]) for _ in range(2)] == [128, 256]


def test_a_folder_keeps_the_starts_of_the_latest_prompts_within_its_limit(tmp_path):
    engines = [roomy(cached_pages=0, folder=CacheFolder(tmp_path, b"", 5 * ENTRY)) for _ in range(2)]
    a, b = TEXT[:1000], TEXT[1:201]
    assert [reused(engines[turn % 2], prompt) for turn, prompt in enumerate((a, a, b, b, a))] == [0, 320, 0, 192, 128]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) == 5 * ENTRY
    CacheFolder(tmp_path, b"", ENTRY)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.posix
def test_a_folder_is_private_whatever_it_was_and_a_link_is_not_followed(tmp_path):
    folder, link = tmp_path / "prefixes", tmp_path / "link"
    folder.mkdir()
    link.symlink_to(folder)
    reused(roomy(folder=CacheFolder(link, b"", 1 << 20)), TEXT[:100])
    assert not list(folder.iterdir())
    folder.chmod(0o777)
    engine = roomy(folder=CacheFolder(folder, b"", 1 << 20))
    for first in range(2):
        reused(engine, TEXT[first:100])
        assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]
        shutil.rmtree(folder)


@pytest.mark.parametrize(("module", "call"), [(os, "open"), (os, "replace")])
def test_a_disk_that_takes_nothing_only_loses_the_saving(module, call, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(module, call, refuse)
    engine = roomy(folder=CacheFolder(tmp_path, b"", 1 << 20))
    assert [reused(engine, TEXT[:100]) for _ in range(2)] == [0, 64]
    assert not list(tmp_path.iterdir())


def test_a_prompt_past_the_folders_limit_does_not_survey_it_for_each_page(tmp_path):
    folder = CacheFolder(tmp_path, b"", 5 * ENTRY)
    with mock.patch.object(folder, "_make_room", wraps=folder._make_room) as surveys:
        reused(roomy(folder=folder), TEXT)
    assert surveys.call_count == 5 + 1
