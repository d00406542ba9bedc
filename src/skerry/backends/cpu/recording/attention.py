"""Records attention over the paged cache."""

from skerry.backends.cpu.kernels.attention import Attend, attend
from skerry.backends.cpu.kernels.rotation import Rotate, RotationShape, rotate_and_cache
from skerry.backends.cpu.program import Argument, Arguments, Call
from skerry.backends.cpu.recording.handles import Tensor
from skerry.backends.cpu.recording.tape import Tape
from skerry.backends.cpu.vector import compile_kernel
from skerry.ops import Heads

_ENDLESS = 1 << 40  # a window that no context fills


class AttentionRecorder(Tape):
    def rotate_and_cache(self, queries: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
        rotated, rotation = self._new(queries.rows, queries.width), heads.rotation
        shape = RotationShape(
            heads.queries // heads.cache.heads,
            heads.cache.head_size,
            len(rotation.frequencies),
            rotation.interleaved,
            heads.query_norm is not None,
            heads.key_norm is not None,
        )
        norms: dict[str, Argument] = {}
        for name, norm in (("query", heads.query_norm), ("key", heads.key_norm)):
            if norm:
                norms |= {f"{name}_norm": norm.weight.floats(), f"{name}_epsilon": norm.epsilon}
        arguments = Arguments(
            Rotate,
            queries=self._plain(queries),
            keys_in=self._plain(keys),
            values=self._plain(values),
            output=self._plain(rotated),
            turns=self._step.turns(rotation),
            **norms,
            **self._cache.slots(heads.cache),
        )
        kernel = compile_kernel(self._isa, rotate_and_cache, shape)
        self._calls.append(Call(kernel, arguments, self._step.span_count, heads.cache.heads))
        return rotated

    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        output, step = self._new(queries.rows, queries.width), self._step
        arguments = Arguments(
            Attend,
            queries=self._plain(queries),
            output=self._plain(output),
            score_scale=heads.score_scale,
            window=min(heads.window or _ENDLESS, _ENDLESS),
            sinks=heads.sinks.floats() if heads.sinks else 0,
            sections=step.sections,
            partials=self._cache.partials,
            arrivals=self._cache.arrivals,
            **self._cache.slots(heads.cache),
        )
        group = heads.queries // heads.cache.heads
        kernel = compile_kernel(self._isa, attend, group, heads.cache.head_size, step.span_tokens)
        self._calls.append(Call(kernel, arguments, step.span_sections, heads.cache.heads))
        return output
