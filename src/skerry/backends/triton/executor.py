"""Steps computed on a GPU. Those that recur are recorded as CUDA graphs and replayed without Python."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import triton

from skerry.backends.torch.devices import free_bytes, working_on
from skerry.backends.torch.executor import SMALLER_CACHE, TorchExecutor
from skerry.backends.triton.device import CompilationNotice, open_device
from skerry.backends.triton.ops import TritonOps
from skerry.backends.triton.recording import Recording
from skerry.backends.triton.resident import Resident
from skerry.backends.triton.step import Shape, Step
from skerry.cache.layout import pages_for
from skerry.cache.state import RecurrentState
from skerry.errors import SkerryError
from skerry.executor import Chunk, Limits, check_step
from skerry.layers.decoder import Decoder, find
from skerry.progress import size_text
from skerry.weights import Weight

_FIRST_PAGES = 64
_SMALLER_MODEL = "Close other programs that use it, choose a smaller quantization, or use --device cpu."


class TritonExecutor(TorchExecutor):
    """`limits.pages` is lowered to what the GPU has room for, though never below one whole context."""

    latest_ops: TritonOps

    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        blocks: range | None = None,
        device: str = "cuda",
        replays_prompts: bool = True,
    ) -> None:
        self.device = open_device(device)
        super().__init__(decoder, limits, blocks, self.device)
        layers = decoder.layers_of(self.blocks)
        self._recordings: dict[tuple[Shape, tuple[int, ...] | None], Recording] = {}
        self._can_record, self._replays_prompts = self.device.type == "cuda", replays_prompts
        self._notice = CompilationNotice()
        needed = sum(weight.nbytes for weight in find(layers, Weight) if not weight.stays_in_file)
        needed += limits.slots * sum(state.bytes_per_sequence for state in find(layers, RecurrentState))
        with working_on(self.device, f"loading {size_text(needed)} of weights", _SMALLER_MODEL):
            if self.device.type == "cuda" and needed > (free := self._free_bytes()):
                raise SkerryError(
                    f"The weights take {size_text(needed)}, and the GPU {self.device} has "
                    f"{size_text(free)} free. {_SMALLER_MODEL}"
                )
            self.resident = Resident(layers, self.device, limits.slots)
            if self.device.type == "cuda":
                torch.cuda.empty_cache()
                room = int(0.75 * self._free_bytes()) // max(1, self.resident.page_bytes)
                self.limits = replace(limits, pages=min(limits.pages, max(room, pages_for(limits.context))))

    def step_ops(self, chunks: Sequence[Chunk]) -> TritonOps:  # type: ignore[override]
        self._make_room(chunks)
        step = Step(Shape.of(chunks), self.limits.context, self.device)
        step.fill(chunks)
        self.latest_ops = TritonOps(chunks, self.resident, step)
        return self.latest_ops

    def run(self, chunks: Sequence[Chunk], state: np.ndarray | None = None) -> np.ndarray:
        check_step(chunks, self.limits, self.decoder.vocabulary)
        shape = Shape.of(chunks)
        decoding = shape.tokens == shape.chunks == shape.outputs
        long_prompt = self._replays_prompts and shape.longest == self.limits.step_tokens and shape.outputs <= 1
        with working_on(self.device, f"computing {shape.tokens} tokens", SMALLER_CACHE), self._notice:
            if not (self._can_record and (decoding or long_prompt)):
                return super().run(chunks, state)
            # Copies of the last sequence fill a batch up to its bucket. They write what it writes, where it does.
            # A recurrent state cannot take a token twice, so there each size of batch has its own recording.
            copies = 0 if self.resident.states else min(_bucket(len(chunks)), self.limits.step_tokens) - len(chunks)
            if state is not None:
                state = np.concatenate([state, *[state[-1:]] * copies])
            result = self._replay([*chunks, *[chunks[-1]] * copies], state)
            return result[: len(result) - copies]

    def close(self) -> None:
        super().close()
        self._recordings.clear()
        self.resident.clear()
        torch.cuda.empty_cache()

    def _free_bytes(self) -> int:
        return free_bytes(self.device) or 0

    def _replay(self, chunks: Sequence[Chunk], state: np.ndarray | None) -> np.ndarray:
        self._make_room(chunks)
        key = Shape.of(chunks), None if state is None else state.shape
        if key not in self._recordings:
            result = super().run(chunks, state)  # this also compiles the kernels, which a recording cannot do
            self._can_record = not self.latest_ops.used_torch
            if self._can_record:
                self._recordings[key] = self._record(chunks, state)
            return result
        recording = self._recordings[key]
        recording.step.fill(chunks)
        if state is not None and recording.state is not None:
            recording.state.copy_(torch.from_numpy(state))
        with self._slots.advancing(chunks):
            recording.replay()
        on_host = torch.empty(recording.result.shape, dtype=torch.float32, pin_memory=recording.result.is_cuda)
        return on_host.copy_(recording.result).numpy()

    def _record(self, chunks: Sequence[Chunk], state: np.ndarray | None) -> Recording:
        x = None if state is None else torch.empty(state.shape, dtype=torch.float32, device=self.device)
        earlier = next(iter(self._recordings.values()), None)
        return Recording(lambda ops, x: self.decoder.forward(ops, self.blocks, x), self.step_ops(chunks), x, earlier)

    def _make_room(self, chunks: Sequence[Chunk]) -> None:
        """Grow the cache to hold the step's pages: to twice its size, or by less where the GPU is nearly full."""
        needed = 1 + max(max(chunk.pages[: pages_for(chunk.start + len(chunk.tokens))]) for chunk in chunks)
        if needed > self.resident.pages:
            self._recordings.clear()  # they hold the old cache's addresses
            pages = min(self.limits.pages, max(_FIRST_PAGES, 2 * self.resident.pages))
            if self.device.type == "cuda":
                room = self._free_bytes() // max(1, self.resident.page_bytes)
                if needed > self.resident.pages + room:
                    raise torch.OutOfMemoryError  # now, and not once half of the layers have taken their share
                pages = min(pages, self.resident.pages + room // 2)
            self.resident.resize_cache(max(needed, pages))


def _bucket(sequences: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    power: int = triton.next_power_of_2(sequences)
    return 3 * power // 4 if sequences <= 3 * power // 4 else power
