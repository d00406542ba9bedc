"""Text: the tokenizer, chat templates, and turning generated ids back into text."""

from typing import TYPE_CHECKING

from skerry.checkpoints.checkpoint import Checkpoint
from skerry.text.detokenizer import Detokenizer
from skerry.text.from_folder import read_folder
from skerry.text.from_gguf import read_gguf
from skerry.text.template import ChatTemplate
from skerry.text.text import Text
from skerry.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import gguf

__all__ = ["ChatTemplate", "Detokenizer", "Text", "Tokenizer", "gguf_metadata", "load_text"]


def load_text(checkpoint: Checkpoint) -> Text:
    return read_gguf(checkpoint) if checkpoint.kind == "gguf" else read_folder(checkpoint)


def gguf_metadata(checkpoint: Checkpoint, vocabulary: int) -> "dict[str, gguf.GGUFValue]":
    """The keys that carry a checkpoint's `Text` in a GGUF file whose embedding has `vocabulary` rows."""
    from skerry.text import to_gguf  # imports gguf, which is slow

    if checkpoint.kind == "gguf":
        return to_gguf.copy_metadata(checkpoint, vocabulary)
    return to_gguf.describe(read_folder(checkpoint), vocabulary)
