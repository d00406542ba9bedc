import random

import pytest

from skerry.text import Detokenizer
from tests.text.support import folder_text, random_texts, save_sentencepiece
from tests.text.tiny_tokenizer import SPECIAL_TOKENS, save_tokenizer


@pytest.fixture(scope="module", params=[save_tokenizer, save_sentencepiece])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param(folder)
    return folder_text(folder).tokenizer


def stream(detokenizer, ids):
    pieces = []
    for token in ids:
        pieces.append(detokenizer.push(token))
        if detokenizer.stop_string:
            break
    return [*pieces, detokenizer.finish()]


def test_any_prompt_and_its_continuation_join_to_the_text(tokenizer):
    for text in random_texts(100, extra=SPECIAL_TOKENS):
        ids = tokenizer.encode(text)
        for cut in range(1, len(ids) + 1):
            shown = tokenizer.decode(ids[:cut]).rstrip("\ufffd")  # less a character that the prompt only begins
            assert shown + "".join(stream(Detokenizer(tokenizer, ids[:cut]), ids[cut:])) == text


def test_any_ids_stream_to_what_they_decode_to(tokenizer):
    chooser = random.Random(0)
    for _ in range(300):
        ids = chooser.choices(range(450), k=10)
        assert "".join(stream(Detokenizer(tokenizer, tokenizer.prefix), ids)) == tokenizer.decode(
            tokenizer.prefix + ids
        )


def test_stop_strings_cut_where_a_plain_search_does_under_any_chunking(tokenizer):
    chooser = random.Random(0)
    prompt = tokenizer.encode("x")
    for _ in range(2000):
        chunks = chooser.choices(["t", "h", "e", "the", " the", "he", " ", "é", "🦙"], k=chooser.randrange(12))
        ids = [token for chunk in chunks for token in tokenizer.encode(chunk)[1:]]
        text = tokenizer.decode(prompt + ids)[1:]
        stop = ["".join(chooser.choices("the é🦙", k=chooser.randint(1, 3))) for _ in range(chooser.randrange(3))]
        if len(text) > 5:
            stop.append(text[(start := chooser.randrange(len(text))) : start + 6] + chooser.choice(["", "t"]))
        found = [(text.index(string) + len(string), text.index(string)) for string in stop if string in text]
        detokenizer = Detokenizer(tokenizer, prompt, stop)
        assert "".join(stream(detokenizer, ids)) == (text[: min(found)[1]] if found else text)
        assert detokenizer.stop_string == (text[min(found)[1] : min(found)[0]] if found else None)


def test_any_ids_with_any_stop_strings_give_the_decoded_text_up_to_the_first(tokenizer):
    """Random ids hold broken characters and added tokens, so stop strings here have U+FFFD in them too."""
    chooser = random.Random(0)
    for _ in range(1000):
        ids = chooser.choices(chooser.choices(range(450), k=5), k=12)
        text = tokenizer.decode(tokenizer.prefix + ids)
        starts = chooser.choices(range(len(text)), k=3) if text else []
        stop = [text[at : at + chooser.randint(1, 6)] + chooser.choice(["", "e", "\ufffd"]) for at in starts]
        found = [(text.index(string) + len(string), text.index(string)) for string in stop if string in text]
        detokenizer = Detokenizer(tokenizer, tokenizer.prefix, stop)
        assert "".join(stream(detokenizer, ids)) == (text[: min(found)[1]] if found else text)
        assert detokenizer.stop_string == (text[min(found)[1] : min(found)[0]] if found else None)


def test_only_a_possible_start_of_a_stop_string_is_held_back(tokenizer):
    pieces = stream(Detokenizer(tokenizer, stop=["STOP"]), tokenizer.encode("STill STO")[1:])
    assert ("".join(pieces[:-1]), pieces[-1]) == ("STill ", "STO")
