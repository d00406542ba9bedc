"""The layers that architectures share, each built from a checkpoint's settings and tensors."""

from collections.abc import Callable
from dataclasses import replace

from skerry.layers.decoder import Block, Decoder, Embedding, Head, Layer
from skerry.models import hyperparameters as hp
from skerry.models import names
from skerry.models.builder.attention import AttentionBuilder
from skerry.models.builder.feedforward import FeedforwardBuilder
from skerry.models.names import Name
from skerry.ops import Linear, Norm
from skerry.weights import Weight


class Builder(AttentionBuilder, FeedforwardBuilder):
    def block(
        self,
        layer: int,
        attention: Layer,
        feedforward: Layer,
        scale: float = 1.0,
        feedforward_norm: Name = names.FEEDFORWARD_NORM,
    ) -> Block:
        before, between = self.norm(names.ATTENTION_NORM, layer), self.norm(feedforward_norm, layer)
        return Block(before, attention, between, feedforward, scale)

    def decoder(
        self,
        block: Callable[[int], Layer],
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        head_norm: Norm | None = None,
    ) -> Decoder:
        table, projection = self._embedding_and_head()
        blocks = tuple(map(block, range(self.layers)))
        head = Head(head_norm or self.norm(names.HEAD_NORM, None), Linear(projection, scale=logit_scale))
        return Decoder(Embedding(table, embedding_scale), blocks, head, self.context)

    def _embedding_and_head(self) -> tuple[Weight, Weight]:
        """As in transformers and llama.cpp, a stored head is used even if the config ties it to the embedding."""
        stored = self.tensors.shape(f"{names.EMBEDDING.gguf}.weight")  # older GGUF files do not state the vocabulary
        shape = (self.settings.get(hp.VOCABULARY, stored[0] if stored else None), self.width)
        may_tie = self.settings.get(hp.TIED_HEAD, self.settings.is_gguf)
        if may_tie and not (self.tensors.has(names.EMBEDDING) and self.tensors.has(names.HEAD)):
            # A writer that drops duplicates may have kept either name.
            table = self.tensors.weight(replace(names.EMBEDDING, aliases=(names.HEAD.huggingface,)), None, shape)
            return table, table
        return self.tensors.weight(names.EMBEDDING, None, shape), self.tensors.weight(names.HEAD, None, shape)
