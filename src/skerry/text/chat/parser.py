"""Splits an assistant's turn into reasoning, text and tool calls while it is being written."""

import re
from itertools import groupby

from skerry.text.chat.calls import CallReader
from skerry.text.chat.deltas import Delta, ToolCallDelta
from skerry.text.chat.formats import HARMONY_NEXT, CallFormat
from skerry.text.chat.reader import Reader, Sink, Step
from skerry.text.chat.turn import Turn

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:/-]+)")
_HEADER_FIELD = re.compile(r"(<\|\w+\|>\s*[!-;=-~]{0,16}|to=[\w.:/-]*)")
_CONTENT_TYPE = re.compile(r"[!-~]{0,16}")  # such as "json", which may stand in a header with no marker
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class TurnParser:
    """`feed` each part of the turn but the last, which goes to `finish`."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._reader = turn, Reader()
        # What has become certain since the last delta.
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._call_parts: list[ToolCallDelta] = []
        self._calls: CallReader | None = None
        if turn.calls and turn.choice != "none":
            self._calls = CallReader(self._reader, turn.calls, turn.tools, self._call_parts.append)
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
        self._reader.extend(text)
        next(self._steps, None)
        delta = Delta("".join(self._text), "".join(self._reasoning), _joined(self._call_parts))
        for parts in (self._text, self._reasoning, self._call_parts):
            parts.clear()
        return delta

    def finish(self, text: str) -> Delta:
        self._reader.ended = True
        return self.feed(text)

    def _plain_turn(self) -> Step[None]:
        reader, reasoning, ends = self._reader, self._turn.reasoning, []
        if reasoning and ((yield from reader.accept(reasoning.opening)) or self._turn.reasoning_open):
            yield from reader.run()
            yield from reader.until([reasoning.closing], self._reasoning.append, trim=True)
            yield from reader.accept(reasoning.closing)
            if reasoning.answer[0] and (yield from reader.accept(reasoning.answer[0])):
                ends.append(reasoning.answer[1])
            yield from reader.run()
        if self._calls and self._turn.calls:
            yield from self._text_and_calls(self._calls, self._turn.calls, ends)
        while marker := (yield from reader.until(ends, self._text.append)):
            reader.at += len(marker)

    def _text_and_calls(self, calls: CallReader, form: CallFormat, ends: list[str]) -> Step[None]:
        reader = self._reader
        if self._turn.answer is not None:
            if not (yield from reader.sees(form.trigger)):
                return  # a JSON answer, whose strings may spell anything
        elif form.bare and (yield from calls.section("")):
            yield from reader.run()
        while (found := (yield from reader.until(form.triggers + ends, self._text.append, trim=True))) in form.triggers:
            if not (yield from calls.section(found)):
                self._text.append((yield from reader.run()) + found)
                reader.at += len(found)
            elif not calls.broken:
                yield from reader.run()

    def _messages(self) -> Step[None]:
        """Harmony: each message has a header that names its channel and, for a call, its recipient."""
        reader = self._reader
        text, reasoning = self._text.append, self._reasoning.append
        spoken: list[Sink] = []
        while (yield from reader.peek()):
            start = reader.at
            header = yield from self._header()
            sink = reasoning if "<|channel|>analysis" in header else text
            if (recipient := _RECIPIENT.search(header)) and self._calls:
                sink = text
                if not (yield from self._calls.arguments_of(recipient[1])):
                    sink(reader.between(start, reader.at))
            elif sink in spoken and (yield from reader.peek()):
                sink("\n\n")
            if sink not in spoken:
                spoken.append(sink)
            yield from self._message_body(sink)

    def _header(self) -> Step[str]:
        """Pass a message's header. Prose in its place is left unread, and one that is cut off says nothing."""
        reader, fields = self._reader, list[str]()
        yield from reader.accept(HARMONY_NEXT)
        start = reader.at
        if (yield from reader.sees("<|channel|>")) or (yield from reader.sees("to=")):
            yield from reader.until(["<|message|>", *_MESSAGE_ENDS], fields.append)
        header = "".join(fields)
        if _CONTENT_TYPE.fullmatch(_HEADER_FIELD.sub("", header).strip()):
            if (yield from reader.take("<|message|>")):
                return header
            if not (yield from reader.peek()):
                return ""
        reader.at = start
        return ""

    def _message_body(self, sink: Sink) -> Step[None]:
        reader = self._reader
        while marker := (yield from reader.until(_MESSAGE_ENDS, sink)):
            reader.at += len(marker)
            if not (yield from reader.peek()) or (yield from reader.sees("<|start|>")):
                return
            sink(marker)


def _joined(parts: list[ToolCallDelta]) -> list[ToolCallDelta]:
    """Each run of a call's arguments as one delta. The one that names the call stays apart."""
    return [
        ToolCallDelta(*head, "".join(part.arguments for part in run))
        for head, run in groupby(parts, lambda part: (part.index, part.id, part.name))
    ]
