"""A tiny model that also has a byte-level tokenizer and a chat template."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny import save_tiny

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)
END = 257


def save_chat_model(folder, seed=0, architecture="granitemoe", **config):
    """Returns transformers' model and tokenizer."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|turn|>", "<|end|>"])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE)
    wrapped.save_pretrained(folder)
    config = {"vocab_size": 258, "eos_token_id": END, "bos_token_id": None, "tie_word_embeddings": False} | config
    return save_tiny(folder, architecture, seed, **config), wrapped


def greedy(reference, prompt, count, **settings):
    ids = torch.tensor([prompt])
    done = reference.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **settings
    )
    return done[0, len(prompt) :].tolist()
