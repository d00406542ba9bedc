"""Records the operations on residual streams, and the n-gram rows that are added to them."""

from skerry.backends.cpu.kernels.streams import Streams, agreement, merge, spread
from skerry.backends.cpu.program import Arguments, Call
from skerry.backends.cpu.recording.handles import Tensor
from skerry.backends.cpu.recording.tape import Tape
from skerry.backends.cpu.vector import Native, compile_kernel
from skerry.backends.ngram_lookup import NgramLookup
from skerry.ops import NgramTable


class StreamRecorder(Tape):
    def spread(
        self, x: Tensor, streams: int, gates: Tensor | None = None, scale: float = 1.0, onto: Tensor | None = None
    ) -> Tensor:
        kernel = compile_kernel(self._isa, spread, x.width, streams, gates is not None, onto is not None)
        return self._over_streams(kernel, x, x.width * streams, scale, gates=gates, other=onto)

    def merge(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        width = x.width // streams
        return self._over_streams(compile_kernel(self._isa, merge, width, streams), x, width, gates=gates)

    def agreement(self, x: Tensor, other: Tensor, streams: int) -> Tensor:
        kernel = compile_kernel(self._isa, agreement, x.width // streams, streams)
        return self._over_streams(kernel, x, streams, other=other)

    def embed_ngrams(self, table: NgramTable) -> Tensor:
        x = self.input(table.width)
        self.lookups.append((NgramLookup(table), self._plain(x)))
        return x

    def _over_streams(
        self, kernel: Native, x: Tensor, width: int, scale: float = 1.0, **operands: Tensor | None
    ) -> Tensor:
        output = self._new(x.rows, width)
        buffers = {name: self._plain(tensor) for name, tensor in operands.items() if tensor}
        arguments = Arguments(Streams, x=self._plain(x), output=self._plain(output), scale=scale, **buffers)
        self._calls.append(Call(kernel, arguments, x.rows.count))
        return output
