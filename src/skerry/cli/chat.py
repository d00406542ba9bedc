"""`skerry run`: one turn, or many."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress

from skerry.api.model import Model
from skerry.api.options import GenerationOptions
from skerry.cli.terminal import note, write_answer
from skerry.errors import SkerryError


def read_prompt(argument: str) -> str:
    prompt = "".join(_stdin_lines()) if argument == "-" else argument
    if not prompt:
        raise SkerryError("The prompt is empty. Give some text, or leave the prompt out to open a chat.")
    return prompt


def _stdin_lines() -> Iterator[str]:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as stdin:
            yield from stdin
    except UnicodeDecodeError:
        raise SkerryError("Standard input is not UTF-8 text. Convert it, for example with iconv.") from None


class Conversation:
    """With `raw` there is no history: each turn is a text of its own to continue."""

    def __init__(self, model: Model, options: GenerationOptions, raw: bool, system: str | None) -> None:
        self._model, self._options, self._raw = model, options, raw
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    def hold(self) -> None:
        if sys.stdin and sys.stdin.isatty():
            self._hold_at_terminal()
            return
        note("Each line of standard input is a turn. To send it all as one prompt, give - as the prompt.")
        for line in _stdin_lines():
            if line.strip():
                self.answer(line.removesuffix("\n"))

    def _hold_at_terminal(self) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.output import create_output

        session: PromptSession[str] = PromptSession("> ", output=create_output(sys.stderr))
        note("Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                with suppress(KeyboardInterrupt):
                    if (line := session.prompt()).strip():
                        self.answer(line)
            except SkerryError as error:
                note(f"Error: {error}")
            except EOFError:
                return

    def answer(self, prompt: str) -> None:
        """An answer that is interrupted stays in the history as far as it got."""
        messages = [*self._messages, {"role": "user", "content": prompt}]
        started = time.perf_counter()
        if self._raw:
            stream = self._model.stream(prompt, **self._options)
        else:
            stream = self._model.stream_chat(messages, **self._options)
        texts, times = [], []
        try:
            with closing(stream):
                for piece in stream:
                    times.append(time.perf_counter())
                    texts.append(piece.text)
                    write_answer(piece.text)
        finally:
            if texts:
                self._messages = [*messages, {"role": "assistant", "content": "".join(texts)}]
                write_answer("\n")
        if not times:
            note(f"[{stream.prompt_tokens} prompt tokens; the context or --max-tokens leaves no room for an answer]")
            return
        statistics = f"{stream.prompt_tokens} prompt tokens in {times[0] - started:.2f} s, {len(times)} generated"
        if len(times) > 1:
            statistics += f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
        if piece.finish_reason == "length":
            full = stream.prompt_tokens + len(times) >= self._model.context
            statistics += "; the context is full" if full else "; stopped at --max-tokens"
        note(f"[{statistics}]")
