"""`skerry run`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from skerry.api.load_options import LoadOptions
from skerry.cli.options import Source, loads_model, samples
from skerry.errors import SkerryError
from skerry.progress import note

if TYPE_CHECKING:
    from skerry.api.answering.options import GenerationOptions

_LONGEST_PROMPT = 1 << 26  # characters, which is past any context
_PROMPT_HELP = "One turn; - reads it from stdin. With none, a chat opens. Put -- before one that starts with a dash."


@loads_model(answers=True)
@samples
def run(
    invocation: Context,
    model: Source,
    prompt: Annotated[str | None, Argument(metavar="PROMPT", help=_PROMPT_HELP)] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    *,
    sampling: "GenerationOptions",
    loading: LoadOptions,
) -> None:
    """Answer a prompt, or chat. Sampling options default to the model's own."""
    from skerry.api.loading import prepare
    from skerry.cli.chat import Conversation, check_first_turn
    from skerry.machine import stdin_has_unread_bytes

    if invocation.args:
        raise SkerryError(
            f"{invocation.args[0]!r} is one argument too many. Put quotes round a prompt or value of several words."
        )
    if raw and system is not None:
        raise SkerryError("--system needs the chat template, which --raw turns off. Give only one of them.")
    text = _read_stdin(raw) if prompt == "-" else prompt
    if text == "":
        raise SkerryError("The prompt is empty. Give some text, or leave the prompt out to open a chat.")
    prepared = prepare(model, loading)
    check_first_turn(prepared, text, raw, system)
    if prompt not in (None, "-") and stdin_has_unread_bytes():
        note("Standard input is not read when a prompt is given. To send it, give - as the prompt.")
    with prepared.start() as loaded:
        conversation = Conversation(loaded, sampling, raw, system)
        if text is None:
            conversation.hold()
        else:
            conversation.answer(text)


def _read_stdin(raw: bool) -> str:
    from skerry.user_files import read_text

    text = read_text(None, "the prompt", _LONGEST_PROMPT)
    return text if raw else text.rstrip("\n")  # echo and editors add one, which is no part of a message
