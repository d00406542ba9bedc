"""BPE's merges, as pairs of the vocabulary's own strings: copies would take tens of megabytes."""

from collections.abc import Iterable

MAX_CHARACTERS = 2**26  # of all the merges, whose number can be far more than the tokens'
LONGEST_PIECE = 2**10  # the search is quadratic in this


def merge_pairs(merges: Iterable[str | list[str]], vocabulary: Iterable[str]) -> list[tuple[str, str]]:
    """Each is stored as "left right", or as a pair."""
    own = {spelling: spelling for spelling in vocabulary}.get
    parts = (merge.partition(" ")[::2] if isinstance(merge, str) else merge for merge in merges)
    return [(own(left, left), own(right, right)) for left, right in parts if left != "#version:"]


def every_split(ranked: Iterable[str], vocabulary: Iterable[str]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken join the neighbours whose union ranks highest, so every split is a merge."""
    own = {spelling: spelling for spelling in vocabulary}.get
    merges, size = [], 0
    for piece in ranked:
        for cut in range(len(piece) - 1, 0, -1):
            if (left := own(piece[:cut])) and (right := own(piece[cut:])):
                merges.append((left, right))
                size += len(piece)
        if size > MAX_CHARACTERS:
            raise ValueError(f"its tokens' merges would take more than {MAX_CHARACTERS:,} characters")
    return merges
