from types import SimpleNamespace

from skerry.api.answering.chat import ChatPiece
from skerry.cli.chat import Conversation


class Answer(list):
    prompt_tokens = 3

    def close(self):
        pass


def test_reasoning_goes_to_stderr_and_the_answer_to_stdout(capsys):
    blank = ChatPiece(*[None] * len(ChatPiece._fields))._replace(text="", reasoning="")
    pieces = Answer([blank._replace(reasoning="Two and two.\x1b"), blank._replace(text="Four")])
    Conversation(SimpleNamespace(stream_chat=lambda messages: pieces, context=9), {}, False, None).answer("2 + 2?")
    printed = capsys.readouterr()
    assert printed.out == "Four\n"
    assert printed.err.startswith("Two and two.\\x1b\n\n[3 prompt tokens")
