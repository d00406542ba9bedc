"""Where a sequence's latest tokens came before, and how often what followed there has come true."""

import numpy as np

_ORDERS = (2, 4, 8)  # the lengths of the n-grams that are indexed
_MULTIPLIER = 0x9E3779B1
_LEAST_BITS = 12
_SLOTS_PER_TOKEN = 2 * len(_ORDERS)  # at least, so that few n-grams push each other out
_COPYING = 6  # a match this long is worth looking for again once it breaks
_DETOUR = 16  # tokens that an edit may put in or leave out
_RESUMED = 2  # is added to the length of a match that is found again

# For matches up to each length, the chance that their next token is right, before the answer itself shows better.
_PRIORS = ((2, 0.25), (3, 0.4), (4, 0.5), (6, 0.6), (9, 0.7), (15, 0.85), (31, 0.92), (32, 0.97))
_LONGEST = _PRIORS[-1][0]
_KINDS = tuple(sum(length > most for most, _ in _PRIORS) for length in range(_LONGEST + 1))
_PRIOR_TRIES = 4.0
_FADING = 1 - 1 / 48  # of a kind's counts, at each try


class Lookup:
    """Follows a list of tokens as it grows, at a cost for each that does not depend on how many there are.

    Every token tests the guess before it, drafted or not, so learning the chances takes no step's time.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._source = self._length = 0  # the guess is the token at `_source`; the `_length` before it match
        self._broken = (0, -_DETOUR)  # the source and the position at which a copy last went wrong
        self._hits, self._tries = [0.0] * len(_PRIORS), [0.0] * len(_PRIORS)
        self._seen = len(tokens) - 1
        self._index(self._seen)

    def catch_up(self) -> None:
        tokens = self._tokens
        for end in range(self._seen + 1, len(tokens) + 1):
            self._seen = end
            if self._length:
                self._test(end - 1)
            if end * _SLOTS_PER_TOKEN > len(self._table):
                self._index(end - 1)
            sources = self._exchange(end)
            if self._length < _ORDERS[-1]:
                self._resume(end)
                for source in sources:
                    self._consider(source, end)

    def chances(self, most: int, least: float) -> list[float]:
        """For each token of a draft, that it and all before it are right, as far as that is at least `least`."""
        chance, chances = 1.0, []
        for length in range(self._length, self._length + most) if self._length else ():
            kind = _KINDS[min(length, _LONGEST)]
            chance *= (self._hits[kind] + _PRIORS[kind][1] * _PRIOR_TRIES) / (self._tries[kind] + _PRIOR_TRIES)
            if chance < least:
                break
            chances.append(chance)
        return chances

    def draft(self, count: int) -> list[int]:
        """A source that runs into the present is a loop, and goes round again."""
        found = self._tokens[self._source : self._source + count]
        return (found * -(-count // len(found)))[:count]

    def _test(self, position: int) -> None:
        right, kind = self._tokens[self._source] == self._tokens[position], _KINDS[min(self._length, _LONGEST)]
        self._hits[kind], self._tries[kind] = self._hits[kind] * _FADING + right, self._tries[kind] * _FADING + 1
        if not right and self._length >= _COPYING:
            self._broken = self._source, position
        self._source, self._length = (self._source + 1, self._length + 1) if right else (0, 0)

    def _resume(self, end: int) -> None:
        """After an edit, copying tends to go on from just past where it stopped."""
        source, position = self._broken
        if end - position < _DETOUR:
            last = self._tokens[end - 1]
            for offset, token in enumerate(self._tokens[source : source + _DETOUR], 1):
                if token == last:
                    self._consider(source + offset, end, _RESUMED)

    def _consider(self, source: int, end: int, credit: int = 0) -> None:
        tokens, length, most = self._tokens, 0, min(source, _LONGEST) if source < end else 0
        while length < most and tokens[source - length - 1] == tokens[end - length - 1]:
            length += 1
        if length + credit > self._length and length >= (1 if credit else _ORDERS[0]):
            self._source, self._length = source, length + credit

    def _exchange(self, end: int) -> list[int]:
        """Enter the n-grams that end here. Gives where those with their hashes last ended."""
        table, code, found = self._table, 0, []
        shift = 33 - len(table).bit_length()
        for order, token in enumerate(reversed(self._tokens[max(end - _ORDERS[-1], 0) : end]), 1):
            code = (code + token + 1) * _MULTIPLIER & 0xFFFFFFFF
            if order in _ORDERS:
                if source := table[code >> shift]:
                    found.append(source)
                table[code >> shift] = end
        return found

    def _index(self, count: int) -> None:
        """As `_exchange` for each of the first `count` tokens, in a new table with room for more."""
        bits = max((_SLOTS_PER_TOKEN * (count + 1)).bit_length(), _LEAST_BITS)
        table, tokens = np.zeros(1 << bits, np.int32), np.array(self._tokens[:count], np.uint32) + np.uint32(1)
        ends, codes = np.arange(1, count + 1, dtype=np.int32), np.zeros(count + 1, np.uint32)
        for order in range(1, min(_ORDERS[-1], count) + 1):
            codes = (codes[1:] + tokens[: count + 1 - order]) * np.uint32(_MULTIPLIER)
            if order in _ORDERS:
                np.maximum.at(table, codes >> (32 - bits), ends[order - 1 :])
        self._table = table.data
