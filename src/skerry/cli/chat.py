"""The conversation that `skerry run` holds: one turn, or many."""

import re
import sys
import time
from contextlib import closing

from skerry.api.answering.chat import ChatPiece
from skerry.api.answering.completion import Piece
from skerry.api.answering.options import GenerationOptions
from skerry.api.answering.prompts import Prompts, TooLong
from skerry.api.loading import Prepared
from skerry.api.model import Model
from skerry.errors import SkerryError
from skerry.progress import counted, note, visible
from skerry.user_files import read_lines

_HELP = "/clear starts afresh, /exit or Ctrl-D leaves, Ctrl-C stops an answer, and /help shows this again."
_COMMAND = re.compile(r"/[a-z?]+", re.IGNORECASE)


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
                if (line := session.prompt()).strip().lower() == "/exit":
                    return
                self._take(line)
            except KeyboardInterrupt:
                pass
            except TooLong as error:
                full = f"With this message the conversation passes the context of {self._model.context} tokens."
                note(f"Error: {error}" if self._messages is self._opening else f"Error: {full} /clear starts afresh.")
            except SkerryError as error:
                note(f"Error: {error}")
            except EOFError:
                return

    def _take(self, line: str) -> None:
        word = line.strip().lower()
        if word == "/clear":
            self._messages = self._opening
            note("The conversation is cleared.")
        elif _COMMAND.fullmatch(word):
            note(_HELP if word == "/help" else f"There is no command {word}. {_HELP}")
        elif word:
            self.answer(line)

    def answer(self, prompt: str) -> None:
        """An answer that is interrupted stays in the history as far as it got."""
        messages = [*self._messages, {"role": "user", "content": prompt}]
        printer, model, options = _Printer(), self._model, self._options
        stream = model.stream(prompt, **options) if self._raw else model.stream_chat(messages, **options)
        try:
            with closing(stream):
                for piece in stream:
                    printer.show(piece)
        finally:
            if printer.texts:
                self._messages = [*messages, {"role": "assistant", "content": "".join(printer.texts)}]
                printer.end()
        note(f"[{printer.statistics(stream.prompt_tokens, model.context)}]")


class _Printer:
    """Shows one answer as it comes: the reasoning on stderr, and the rest on stdout."""

    def __init__(self) -> None:
        self.texts: list[str] = []  # one for each token
        self._started = self._first = self._last = time.perf_counter()
        self._in_reasoning = self._cut_off = False

    def show(self, piece: Piece | ChatPiece) -> None:
        self._last, self._cut_off = time.perf_counter(), piece.finish_reason == "length"
        if not self.texts:
            self._first = self._last
        self.texts.append(piece.text)
        if isinstance(piece, ChatPiece) and piece.reasoning:
            self._in_reasoning = True
            note(piece.reasoning, end="")
        if piece.text:
            self._write(piece.text)

    def end(self) -> None:
        self._write("\n")

    def statistics(self, prompt_tokens: int, context: int) -> str:
        line, count = counted(prompt_tokens, "prompt token"), len(self.texts)
        if not count:
            return f"{line}; the context or --max-tokens leaves no room for an answer"
        line += f", first token after {self._first - self._started:.2f} s, {count} generated"
        if self._last > self._first:
            line += f" at {(count - 1) / (self._last - self._first):.1f} tokens/s"
        if self._cut_off:
            line += "; the context is full" if prompt_tokens + count >= context else "; stopped at --max-tokens"
        return line

    def _write(self, text: str) -> None:
        """A file or a pipe gets exactly what the model wrote."""
        if self._in_reasoning:
            self._in_reasoning = False
            note("\n")  # on a terminal the two would run together
        print(visible(text.replace("\r", "")) if sys.stdout.isatty() else text, end="", flush=True)
