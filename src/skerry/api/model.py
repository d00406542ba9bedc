"""A loaded model, as users call it."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any, NoReturn, Self, Unpack

import numpy as np

from skerry.api.answering.batching import Batch
from skerry.api.answering.chat import ChatCompletion, ChatStream
from skerry.api.answering.chat_requests import Chats
from skerry.api.answering.completion import Completion, Piece, Stream
from skerry.api.answering.likelihood import Likelihood, Question, likelihoods
from skerry.api.answering.options import ChatOptions, GenerationOptions, Settings, check_options
from skerry.api.answering.prompts import Ids, Messages, Prompts
from skerry.api.measuring.profiling import Profiler
from skerry.cache.layout import PAGE_TOKENS
from skerry.engine import Constraint, Engine, Generation, Sampler, Scoring, Statistics
from skerry.errors import SkerryError
from skerry.planning.placement import Placement
from skerry.planning.placement.capacity import BATCH_SEQUENCES
from skerry.text import Detokenizer, Text, Tokenizer
from skerry.text.chat.turn import ToolChoice


class Model:
    """Made by `skerry.load`. Threads may share one, and their calls then run as one batch."""

    def __init__(self, engine: Engine, text: Text, vocabulary: int, placement: Placement, threads: int) -> None:
        self.vocabulary = vocabulary
        self.context = engine.limits.context
        self._engine, self._text, self._placement, self._threads = engine, text, placement, threads
        self._prompts = Prompts(text, vocabulary, self.context)
        self._chats = Chats(text, self._prompts, vocabulary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise SkerryError(
            "A model cannot be copied or sent to another process. Load it there, or share it between threads."
        )

    def close(self) -> None:
        """Give back the model's threads and memory."""
        self._engine.close()

    @property
    def placement(self) -> Placement:
        return self._placement

    @property
    def device(self) -> str:
        return self.placement.name

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def cache_tokens(self) -> int:
        """For all sequences together."""
        return self._engine.limits.pages * PAGE_TOKENS

    @property
    def state_slots(self) -> int:
        """How many sequences can hold recurrent state; 0 if there is none."""
        return self._engine.limits.slots

    @property
    def outage(self) -> str | None:
        """Why a model on a cluster cannot answer just now. It comes back by itself once there is room."""
        return self._engine.outage

    @property
    def text(self) -> Text:
        """The tokenizer, the chat template and the end tokens."""
        return self._text

    @property
    def tokenizer(self) -> Tokenizer:
        self._engine.check_open()
        return self._text.require_tokenizer()

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, after BOS if the model takes one."""
        return self.tokenizer.encode(text)

    def decode(self, ids: Ids) -> str:
        """The inverse of `encode`."""
        return self.tokenizer.decode(self._prompts.valid_ids(ids))

    def logits(self, prompt: str | Ids) -> np.ndarray:
        """float32 [tokens, vocabulary]. Row i predicts the token after token i."""
        ids = self._prompts.plain(prompt)
        try:
            logits, row = np.empty((len(ids), self.vocabulary), np.float32), 0
        except MemoryError:
            raise SkerryError(f"The logits of {len(ids)} tokens do not fit in memory. Use stream_logits.") from None
        with closing(self.stream_logits(ids)) as blocks:
            for block in blocks:
                logits[row : row + len(block)] = block
                row += len(block)
        return logits

    def stream_logits(self, prompt: str | Ids) -> Generator[np.ndarray, None, None]:
        """The rows of `logits`, a block at a time, for when all of them would take too much memory."""
        request = Scoring(self._prompts.plain(prompt))
        try:
            self._engine.submit(request)
            remaining = len(request.tokens)
            while remaining:
                self._engine.wait((request,))
                block = request.take()
                remaining -= len(block)
                yield block
        finally:
            request.cancel()

    def likelihoods(self, pairs: Iterable[tuple[str | Ids, Ids]]) -> list[Likelihood]:
        """For each prompt and the ids that continue it, their log probability. The pairs share steps."""
        questions = []
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise SkerryError("likelihoods takes a list of pairs, each a prompt and the ids that continue it.")
            prompt, rest = self._prompts.plain(pair[0]), self._prompts.valid_ids(pair[1])
            inputs = self._prompts.plain(prompt + rest[:-1])
            questions.append(Question(inputs + rest[-1:], len(rest)))
        return likelihoods(self._engine, questions)

    def stream(
        self, prompt: str | Ids, *, constraint: Constraint | None = None, **options: Unpack[GenerationOptions]
    ) -> Stream:
        """Continue a text or a list of ids, one piece for each token."""
        return self._stream(self._prompts.plain(prompt), self._settings(options), constraint)

    def streams(self, n: int, prompt: str | Ids, **options: Unpack[GenerationOptions]) -> list[Stream]:
        """`n` answers to a prompt that is tokenized once. A seed goes up by one for each."""
        ids = self._prompts.plain(prompt)
        return [self._stream(list(ids), settings) for settings in self._settings(options).for_answers(n)]

    def generate(
        self, prompt: str | Ids, *, constraint: Constraint | None = None, **options: Unpack[GenerationOptions]
    ) -> Completion:
        """Continue a text or a list of ids.

        The options are max_tokens, stop, seed, temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty,
        frequency_penalty, logit_bias, logprobs, ignore_eos, reuse_prefix and speculate.
        """
        return self.stream(prompt, constraint=constraint, **options).complete()

    def stream_chat(
        self, messages: Messages, tools: Messages | None = None, **options: Unpack[ChatOptions]
    ) -> ChatStream:
        """The assistant's next turn, one piece for each token."""
        return self.chat_streams(1, messages, tools, **options)[0]

    def chat_streams(
        self, n: int, messages: Messages, tools: Messages | None = None, **options: Unpack[ChatOptions]
    ) -> list[ChatStream]:
        """As `streams`, for the assistant's next turn."""
        settings = self._settings(options, in_chat=True).for_answers(n)
        turn = self._chats.open(messages, tools, options, len(settings))
        return [
            ChatStream(self._stream(list(turn.ids), own, constraint), parser)
            for own, (constraint, parser) in zip(settings, turn.answers, strict=True)
        ]

    def chat(self, messages: Messages, tools: Messages | None = None, **options: Unpack[ChatOptions]) -> ChatCompletion:
        """The assistant's next turn.

        Beside `generate`'s options it takes tool_choice, response_format, parallel_tool_calls and chat_template_kwargs.
        """
        return self.stream_chat(messages, tools, **options).complete()

    def count_chat_tokens(
        self,
        messages: Messages,
        tools: Messages | None = None,
        *,
        tool_choice: ToolChoice | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """How long `chat`'s prompt would be, even if that is more than the context holds."""
        self._engine.check_open()
        return self._chats.count(messages, tools, tool_choice, chat_template_kwargs)

    def generate_batch(self, prompts: Iterable[str | Ids], **options: Unpack[GenerationOptions]) -> list[Completion]:
        """What `generate` gives for each prompt, sooner: the prompts share steps."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise SkerryError("generate_batch takes a list of prompts. For one prompt, use generate.")
        settings = self._settings(options)
        waiting = deque(enumerate(self._prompts.batch(prompts)))
        running: dict[Stream, tuple[int, list[Piece]]] = {}
        done: dict[int, Completion] = {}
        with closing(self.batch()) as batch:
            while waiting or running:
                while waiting and len(running) < BATCH_SEQUENCES:
                    index, ids = waiting.popleft()
                    stream = self._stream(ids, settings)
                    stream.request.watched = False
                    running[stream] = index, []
                    batch.add(stream)
                for stream, piece in batch.step():
                    if isinstance(piece, SkerryError):
                        raise piece
                    running[stream][1].append(piece)
                for stream in [stream for stream in running if stream.ended]:
                    index, pieces = running.pop(stream)
                    done[index] = Completion.of(pieces, stream.prompt_tokens, stream.cached_tokens)
        return [done[index] for index in sorted(done)]

    def batch(self) -> Batch:
        """For one thread to drive any number of streams, a step at a time."""
        self._engine.check_open()
        return Batch(self._engine)

    def statistics(self) -> Statistics:
        """Pages, sequences and running totals. Any thread may ask, and it does not wait for a step."""
        return self._engine.statistics()

    def fired_experts(self) -> list[np.ndarray]:
        """For each layer with experts, how many tokens of the latest step went to each one. Any thread may ask.

        It is empty for a dense model, and on backends other than the CPU's own.
        """
        return self._engine.check_open().fired_experts()

    def profiler(self) -> Profiler:
        """Times the operations of the steps that it watches. No other thread may use the model meanwhile."""
        return Profiler(self._engine)

    def _settings(self, options: GenerationOptions, in_chat: bool = False) -> Settings:
        self._engine.check_open()
        return check_options(options, self._text.sampling_defaults, in_chat)

    def _stream(self, ids: list[int], settings: Settings, constraint: Constraint | None = None) -> Stream:
        tokenizer = self.tokenizer if settings.stop else self._text.tokenizer
        detokenizer = Detokenizer(tokenizer, ids, settings.stop) if tokenizer else None
        room = self.context - len(ids)
        most = room if settings.max_tokens is None else min(settings.max_tokens, room)
        end_tokens = frozenset() if settings.ignore_eos else self._text.end_tokens
        sampler = Sampler(settings.sampling, self.vocabulary, len(ids))
        request = Generation(
            ids, sampler, most, end_tokens, settings.reuse_prefix, constraint, settings.logprobs, settings.speculate
        )
        return Stream(self._engine, request, detokenizer)
