"""Records attention over the paged cache."""

import functools
from dataclasses import replace

import numpy as np

from skerry.backends.cpu.descriptor import RowSet
from skerry.backends.cpu.kernels.attention import SECTION_TOKENS, attend
from skerry.backends.cpu.kernels.attention_items import Attend, AttentionShape
from skerry.backends.cpu.kernels.centres import Centre, place_centres, turns_as_words
from skerry.backends.cpu.kernels.index import Choose, IndexShape, cache_index_keys, choose_blocks, pool_blocks
from skerry.backends.cpu.kernels.latent import ByHead, CacheLatent, Spread, cache_latent, join_heads, spread_heads
from skerry.backends.cpu.kernels.product import MAX_TOKENS
from skerry.backends.cpu.kernels.rotation import Rotate, RotationShape, rotate_and_cache
from skerry.backends.cpu.program import Argument, Arguments, Call
from skerry.backends.cpu.recording.handles import Tensor
from skerry.backends.cpu.recording.labels import ATTENTION, attention_label
from skerry.backends.cpu.recording.products import ProductRecorder
from skerry.backends.cpu.sizes import check_index
from skerry.backends.cpu.vector import LOG2_E, compile_kernel
from skerry.cache.layout import PAGE_TOKENS
from skerry.ops import Heads, Linear, Norm, Rotation
from skerry.ops.attention import Index, LatentHeads

_ENDLESS = 1 << 40  # a window that no context fills
_LATENT_GROUP = 32  # heads in an item: enough to pay for transposing a page, and few enough to share out a token


class AttentionRecorder(ProductRecorder):
    def rotate_and_cache(self, queries: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
        rotated, rotation = self._new(queries.rows, queries.width), heads.rotation
        shape = RotationShape(
            heads.queries // heads.cache.heads,
            heads.cache.head_size,
            len(rotation.frequencies),
            rotation.interleaved,
            heads.query_norm is not None,
            heads.key_norm is not None,
            keys_by_token=heads.cache.index is not None,
            codes=heads.cache.codes,
        )
        self._place_centres(keys, 0, heads)
        arguments = Arguments(
            Rotate,
            queries=self._plain(queries),
            keys_in=self._plain(keys),
            values=self._plain(values),
            output=self._plain(rotated),
            page_turns=self._page_turns(heads),
            turns=self._turns(rotation),
            **_norm_slots(heads.query_norm, heads.key_norm),
            **self._cache.slots(heads.cache),
        )
        kernel = compile_kernel(self._isa, rotate_and_cache, shape)
        self._calls.append(Call(kernel, arguments, self._step.span_count, heads.cache.heads, ATTENTION))
        return rotated

    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        shape = AttentionShape(heads.queries // heads.cache.heads, heads.cache.head_size, self._step.span_tokens)
        return self._attend(queries, self._new(queries.rows, queries.width), heads, shape)

    def attend_latent(self, queries: Tensor, compressed: Tensor, latent: LatentHeads) -> Tensor:
        heads, tokens, rotation = latent.heads, queries.rows, latent.heads.rotation
        count, rank, own = latent.keys.shape
        shared, value_size = heads.cache.head_size - rank, latent.values.shape[1]
        rows = RowSet(count * tokens.capacity, count * -(-tokens.capacity // MAX_TOKENS))

        def between(by_token: Tensor, by_head: Tensor) -> dict[str, Argument]:
            return {"tokens": tokens.count, "by_token": self._plain(by_token), "by_head": self._plain(by_head)}

        spread, absorbed = self._new(rows, own), self._new(rows, rank + shared)
        arguments = Arguments(
            Spread, groups=rows.groups, group_count=rows.group_count, row_count=rows.count, **between(queries, spread)
        )
        self._calls.append(
            Call(compile_kernel(self._isa, spread_heads, count, own, own + shared), arguments, tokens.count)
        )
        self._multiply(spread, rows.in_order, [Linear(latent.keys)], [absorbed], None)

        self._place_centres(compressed, rank, heads)
        arguments = Arguments(
            CacheLatent,
            page_turns=self._page_turns(heads),
            compressed=self._plain(compressed),
            turns=self._turns(rotation),
            norm=latent.norm.weight.floats(),
            epsilon=latent.norm.epsilon,
            **between(queries, absorbed),
            **self._cache.slots(heads.cache),
        )
        sizes = count, own, rank, shared, len(rotation.frequencies), rotation.interleaved, heads.cache.codes
        kernel = compile_kernel(self._isa, cache_latent, *sizes)
        self._calls.append(Call(kernel, arguments, self._step.span_count, label=ATTENTION))

        group = max(size for size in range(1, _LATENT_GROUP + 1) if count % size == 0)
        shape = AttentionShape(group, rank + shared, self._step.span_tokens, latent=rank)
        mixed = self._attend(absorbed, Tensor(rows, rank, absorbed.buffer), heads, shape, tokens=tokens.count)
        output = self._new(tokens, count * value_size)
        arguments = Arguments(ByHead, **between(output, self.linear(mixed, Linear(latent.values))[0]))
        self._calls.append(Call(compile_kernel(self._isa, join_heads, count, value_size), arguments, tokens.count))
        return output

    def attend_indexed(
        self, queries: Tensor, index_queries: Tensor, index_keys: Tensor, heads: Heads, index: Index
    ) -> Tensor:
        cache, rotation, size = heads.cache, heads.rotation, index_keys.width
        context = self._step.most_sections * SECTION_TOKENS
        block_tokens = min(index.block_tokens, context + 1)  # no larger block could be finished either
        blocks = min(index.blocks, context // block_tokens)
        pairs = len(rotation.frequencies)
        choosing = IndexShape(index_queries.width // size, size, block_tokens, pairs, rotation.interleaved)
        check_index(choosing, context)
        chosen = self._plain(self._new(queries.rows, blocks + 1, np.int32))
        arguments = Arguments(
            Choose,
            offset=cache.entry_bytes * PAGE_TOKENS,
            queries=self._plain(index_queries),
            new_keys=self._plain(index_keys),
            turns=self._turns(rotation),
            chosen=chosen,
            most_chosen=blocks,
            **_norm_slots(index.query_norm, index.key_norm),
            **self._cache.slots(cache),
        )
        for stage in (cache_index_keys, pool_blocks, choose_blocks):
            kernel = compile_kernel(self._isa, stage, choosing)
            self._calls.append(Call(kernel, arguments, self._step.span_count, label=ATTENTION))
        shape = AttentionShape(
            heads.queries // cache.heads, cache.head_size, self._step.span_tokens, block_tokens=block_tokens
        )
        output = self._new(queries.rows, queries.width)
        return self._attend(
            queries, output, heads, shape, (blocks + 1) * block_tokens, chosen=chosen, most_chosen=blocks
        )

    def _attend(
        self,
        queries: Tensor,
        output: Tensor,
        heads: Heads,
        shape: AttentionShape,
        reach: int = _ENDLESS,
        **slots: Argument,
    ) -> Tensor:
        codes, rotation = heads.cache.codes, heads.rotation
        shape = replace(shape, codes=codes)
        if codes and codes.turning:
            shape = replace(shape, pairs=len(rotation.frequencies), interleaved=rotation.interleaved)
            slots["page_turns"] = turns_as_words(rotation)
        arguments = Arguments(
            Attend,
            queries=self._plain(queries),
            output=self._plain(output),
            score_scale=heads.score_scale * LOG2_E,
            window=min(heads.window or _ENDLESS, _ENDLESS),
            sinks=heads.sinks.floats() * LOG2_E if heads.sinks else 0,
            sections=self._step.sections,
            partials=self._cache.partials,
            arrivals=self._cache.arrivals,
            **slots,
            **self._cache.slots(heads.cache),
        )
        items = heads.queries * shape.span_tokens // shape.most_rows
        kernel = compile_kernel(self._isa, attend, shape)
        label = attention_label(heads, self._step, min(heads.window or reach, reach))
        self._calls.append(Call(kernel, arguments, self._step.span_sections, items, label))
        return output

    def _place_centres(self, keys: Tensor, first_channel: int, heads: Heads) -> None:
        codes, rotation = heads.cache.codes, heads.rotation
        if not (codes and codes.centred):
            return
        arguments = Arguments(
            Centre,
            runs=self._step.runs,
            keys_in=self._plain(keys),
            first_channel=first_channel,
            heads=heads.cache.heads,
            turns=self._turns(rotation),
            page_turns=self._page_turns(heads),
            **_norm_slots(None, heads.key_norm),
            **self._cache.slots(heads.cache),
        )
        shape = codes, len(rotation.frequencies), rotation.interleaved, heads.key_norm is not None
        kernel = compile_kernel(self._isa, place_centres, *shape)
        self._calls.append(Call(kernel, arguments, self._step.run_count, label=ATTENTION))

    def _page_turns(self, heads: Heads) -> Argument:
        return _page_table(heads.rotation) if heads.cache.codes else 0

    def _turns(self, rotation: Rotation) -> Argument:
        return self._step.turns(rotation) if rotation.frequencies else 0


_page_table = functools.cache(Rotation.page_table)  # layers share one


def _norm_slots(query: Norm | None, key: Norm | None) -> dict[str, Argument]:
    slots: dict[str, Argument] = {}
    for name, norm in (("query", query), ("key", key)):
        if norm:
            slots |= {f"{name}_norm": norm.weight.floats(), f"{name}_epsilon": norm.epsilon}
    return slots
