"""Splits an assistant's turn into reasoning, text and tool calls while it is being written."""

import re

from skerry.text.chat.calls import CallReader
from skerry.text.chat.deltas import Delta, ToolCallDelta
from skerry.text.chat.formats import HARMONY_NEXT, CallFormat
from skerry.text.chat.reader import Reader, Sink, Step
from skerry.text.chat.turn import Turn

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:/-]+)")


class TurnParser:
    """`feed` each part of the turn but the last, which goes to `finish`."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._reader, self._delta = turn, Reader(), Delta()
        self._calls: CallReader | None = None
        if turn.calls and turn.choice != "none":
            self._calls = CallReader(self._reader, turn.calls, turn.tools, self._add_call)
        self._steps = self._messages() if turn.calls and turn.calls.channels else self._plain_turn()

    @property
    def called(self) -> bool:
        return bool(self._calls and self._calls.count)

    @property
    def broken(self) -> bool:
        """Whether the arguments of a call that has been given out are incomplete."""
        return bool(self._calls and self._calls.broken)

    def feed(self, text: str) -> Delta:
        """What this text makes certain."""
        self._reader.text += text
        next(self._steps, None)
        delta, self._delta = self._delta, Delta()
        return delta

    def finish(self, text: str) -> Delta:
        self._reader.ended = True
        return self.feed(text)

    def _plain_turn(self) -> Step[None]:
        reader, reasoning, ends = self._reader, self._turn.reasoning, []
        if reasoning and ((yield from reader.accept(reasoning.opening)) or self._turn.reasoning_open):
            yield from reader.run()
            yield from reader.until([reasoning.closing], self._add_reasoning, trim=True)
            yield from reader.accept(reasoning.closing)
            if reasoning.answer[0] and (yield from reader.accept(reasoning.answer[0])):
                ends.append(reasoning.answer[1])
            yield from reader.run()
        if self._calls and self._turn.calls:
            yield from self._text_and_calls(self._calls, self._turn.calls, ends)
        while marker := (yield from reader.until(ends, self._add_text)):
            reader.at += len(marker)

    def _text_and_calls(self, calls: CallReader, form: CallFormat, ends: list[str]) -> Step[None]:
        reader = self._reader
        if self._turn.answer is not None:
            if not (yield from reader.sees(form.trigger)):
                return  # a JSON answer, whose strings may spell anything
        elif form.bare and (yield from calls.section("")):
            yield from reader.run()
        while (found := (yield from reader.until(form.triggers + ends, self._add_text, trim=True))) in form.triggers:
            if not (yield from calls.section(found)):
                self._add_text((yield from reader.run()) + found)
                reader.at += len(found)
            elif not calls.broken:
                yield from reader.run()

    def _messages(self) -> Step[None]:
        """Harmony: each message has a header that names its channel and, for a call, its recipient."""
        reader, spoken = self._reader, set()
        while (yield from reader.peek()):
            start, header = reader.at, list[str]()
            yield from reader.accept(HARMONY_NEXT)
            if (yield from reader.sees("<|channel|>")) or (yield from reader.sees("to=")):
                yield from reader.until(["<|message|>"], header.append)
            if not (yield from reader.take("<|message|>")):
                if header or reader.at > start:
                    return  # cut off before it said anything
                yield from reader.until([], self._add_text)
                return
            recipient = _RECIPIENT.search("".join(header))
            sink = self._add_reasoning if "<|channel|>analysis" in "".join(header) else self._add_text
            if recipient and self._calls:
                sink = self._add_text
                if not (yield from self._calls.arguments_of(recipient[1])):
                    sink(reader.text[start : reader.at])
            elif sink in spoken:
                sink("\n\n")
            spoken.add(sink)
            yield from self._message_body(sink)

    def _message_body(self, sink: Sink) -> Step[None]:
        reader = self._reader
        while marker := (yield from reader.until(["<|end|>", "<|call|>", "<|return|>"], sink)):
            reader.at += len(marker)
            if not (yield from reader.peek()) or (yield from reader.sees("<|start|>")):
                return
            sink(marker)

    def _add_text(self, text: str) -> None:
        self._delta.text += text

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_call(self, delta: ToolCallDelta) -> None:
        calls = self._delta.tool_calls
        if calls and calls[-1].index == delta.index and calls[-1].id is None:
            calls[-1] = calls[-1]._replace(arguments=calls[-1].arguments + delta.arguments)
        else:
            calls.append(delta)
