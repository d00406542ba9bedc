"""`skerry run`: one turn, or many."""

import sys
import time
from contextlib import closing, suppress

from skerry.api.answering.chat import ChatPiece
from skerry.api.answering.options import GenerationOptions
from skerry.api.answering.prompts import Prompts, TooLong
from skerry.api.loading import Prepared
from skerry.api.model import Model
from skerry.cli.terminal import note, write_answer, write_reasoning
from skerry.errors import SkerryError
from skerry.machine import stdin_has_unread_bytes
from skerry.progress import counted
from skerry.user_files import read_lines, read_text

_LONGEST_PROMPT = 1 << 26  # characters, which is past any context
_HELP = "/clear starts afresh, /exit or Ctrl-D leaves, Ctrl-C stops an answer, and /help shows this again."


def read_prompt(argument: str, raw: bool) -> str:
    prompt = argument
    if argument == "-":
        text = read_text(None, "the prompt", _LONGEST_PROMPT)
        prompt = text if raw else text.rstrip("\n")  # echo and editors add one, which is no part of a message
    if not prompt:
        raise SkerryError("The prompt is empty. Give some text, or leave the prompt out to open a chat.")
    return prompt


def note_unread_stdin() -> None:
    """Neither reads nor waits, since scripts often inherit a stdin that never closes or is meant for others."""
    if stdin_has_unread_bytes():
        note("Standard input is not read when a prompt is given. To send it, give - as the prompt.")


def check_first_turn(model: Prepared, prompt: str | None, raw: bool, system: str | None) -> None:
    """Raises what the turn would. With no prompt yet, a short one stands in."""
    prompts = Prompts(model.text, model.vocabulary, model.context)
    if raw:
        prompts.plain(prompt or "a")
    else:
        prompts.chat([*_opening(system), {"role": "user", "content": prompt or "a"}], None)


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


class Conversation:
    """With `raw` there is no history: each turn is a text of its own to continue."""

    def __init__(self, model: Model, options: GenerationOptions, raw: bool, system: str | None) -> None:
        self._model, self._options, self._raw = model, options, raw
        self._messages = self._opening = _opening(system)

    def hold(self) -> None:
        if sys.stdin and sys.stdin.isatty():
            self._hold_at_terminal()
            return
        note("Each line of standard input is a turn. To send it all as one prompt, give - as the prompt.")
        for line in read_lines(None, "the turns"):
            if line.strip():
                self.answer(line.removesuffix("\n"))

    def _hold_at_terminal(self) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.output import create_output

        session: PromptSession[str] = PromptSession("> ", output=create_output(sys.stderr))
        note(_HELP)
        while True:
            try:
                with suppress(KeyboardInterrupt):
                    line = session.prompt()
                    match line.strip():
                        case "/exit":
                            return
                        case "/help":
                            note(_HELP)
                        case "/clear":
                            self._messages = self._opening
                            note("The conversation is cleared.")
                        case text if text:
                            self.answer(line)
            except TooLong as error:
                full = f"With this message the conversation passes the context of {self._model.context} tokens."
                note(f"Error: {error}" if self._messages is self._opening else f"Error: {full} /clear starts afresh.")
            except SkerryError as error:
                note(f"Error: {error}")
            except EOFError:
                return

    def answer(self, prompt: str) -> None:
        """An answer that is interrupted stays in the history as far as it got."""
        messages = [*self._messages, {"role": "user", "content": prompt}]
        started = time.perf_counter()
        model, options = self._model, self._options
        stream = model.stream(prompt, **options) if self._raw else model.stream_chat(messages, **options)
        texts, times = [], []
        try:
            with closing(stream):
                for piece in stream:
                    times.append(time.perf_counter())
                    texts.append(piece.text)
                    if isinstance(piece, ChatPiece):
                        write_reasoning(piece.reasoning)
                    write_answer(piece.text)
        finally:
            if texts:
                self._messages = [*messages, {"role": "assistant", "content": "".join(texts)}]
                write_answer("\n")
        prompt_size = counted(stream.prompt_tokens, "prompt token")
        if not times:
            note(f"[{prompt_size}; the context or --max-tokens leaves no room for an answer]")
            return
        statistics = f"{prompt_size}, first token after {times[0] - started:.2f} s, {len(times)} generated"
        if len(times) > 1:
            statistics += f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
        if piece.finish_reason == "length":
            full = stream.prompt_tokens + len(times) >= self._model.context
            statistics += "; the context is full" if full else "; stopped at --max-tokens"
        note(f"[{statistics}]")
