"""Holds an answer to a grammar, with llguidance. Importing this imports that."""

import threading
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np

from skerry.errors import SkerryError
from skerry.text.chat.formats import is_marker
from skerry.text.tokenizer import Tokenizer

_STACK_BYTES = 32 << 20  # llguidance follows a schema's references on the stack, and the caller's may be small
_STACK_SIZE_LOCK = threading.Lock()  # that setting is the whole process's


class Guide:
    """A model's vocabulary as llguidance indexes it. It is slow to make, so one serves every request."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Set[int]) -> None:
        ends = sorted(token for token in end_tokens if token < vocabulary)
        if not ends:
            raise SkerryError("This model names no end token, so an answer in a fixed form could never finish.")
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocabulary, ends))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=ends)

    def constraint(self, grammar: str) -> "GrammarConstraint":
        limits = llguidance.LLParserLimits(verbose_errors=False)  # the verbose ones quote the answer
        with ThreadPoolExecutor(1, "skerry-grammar") as pool:
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    matcher = pool.submit(llguidance.LLMatcher, self._tokenizer, grammar, log_level=0, limits=limits)
                finally:
                    threading.stack_size(usual)
            constraint = GrammarConstraint(matcher.result())
        constraint.mask()
        return constraint


class GrammarConstraint:
    """The engine's `Constraint`, for one answer."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher, self._interrupted = matcher, False

    def mask(self) -> np.ndarray:
        words = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            lines = self._matcher.get_error().splitlines()
            if self._interrupted:
                raise SkerryError("An interrupt left this answer's grammar halfway through a token. Ask again.")
            if lines[0].startswith("panic:") and "type: <class 'KeyboardInterrupt'>" in lines[0]:
                self._interrupted = True  # Ctrl-C came while llguidance was calling the tokenizer, and it caught that
                raise KeyboardInterrupt
            cause = " ".join(line.strip() for line in lines if not line.lstrip("0123456789 ").startswith("|"))
            raise SkerryError(f"The JSON schema cannot be enforced ({cause[:300]}). Correct or simplify it.")
        return np.frombuffer(words, np.int32)

    def advance(self, token: int) -> None:
        if not self._matcher.is_stopped():  # with ignore_eos, end tokens follow one another
            self._matcher.consume_token(token)


class _Vocabulary:
    """What llguidance asks of a tokenizer. The formats' markers count as text, which is how the parser sees them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: list[int]) -> None:
        self._encode = tokenizer.encode_bare
        self.eos_token_id = ends[0]
        self.tokens = [tokenizer.spell(token) for token in range(vocabulary)]
        controls = {token for spelling, token in tokenizer.control_tokens.items() if not is_marker(spelling)}
        self._special = {token for token in controls if token < vocabulary} | set(ends)
        self.special_token_ids = sorted(self._special)
        self._ids = {piece: token for token, piece in enumerate(self.tokens) if token not in self._special}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of text that a grammar leaves no choice about."""
        ids = self._encode(text.decode(errors="replace"))
        usable = (token for token in ids if token < len(self.tokens) and token not in self._special)
        if b"".join(self.tokens[token] for token in usable) == text:
            return ids
        ids, at = [], 0  # the pipeline added a space, normalized, or found a control token: take the longest pieces
        while at < len(text):
            size = next((size for size in range(self._longest, 0, -1) if text[at : at + size] in self._ids), 0)
            if not size:
                break
            ids.append(self._ids[text[at : at + size]])
            at += size
        return ids
