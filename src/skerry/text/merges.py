"""SentencePiece and tiktoken join the neighbours whose union ranks highest. That is BPE with every split as a merge."""

from collections.abc import Iterable

MAX_CHARACTERS = 2**26  # of all the merges, whose number can be far more than the tokens'
LONGEST_PIECE = 2**10  # the search is quadratic in this


def every_split(ranked: Iterable[str], vocabulary: Iterable[str]) -> list[tuple[str, str]]:
    own = {spelling: spelling for spelling in vocabulary}.get  # copies would take tens of megabytes
    merges, size = [], 0
    for piece in ranked:
        for cut in range(len(piece) - 1, 0, -1):
            if (left := own(piece[:cut])) and (right := own(piece[cut:])):
                merges.append((left, right))
                size += len(piece)
        if size > MAX_CHARACTERS:
            raise ValueError(f"its tokens' merges would take more than {MAX_CHARACTERS:,} characters")
    return merges
