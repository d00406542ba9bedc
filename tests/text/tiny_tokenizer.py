"""Small tokenizers, trained on the spot and saved as a Hugging Face folder would hold them."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

BOS, EOS, START, END = SPECIAL_TOKENS = ("<s>", "</s>", "<|im_start|>", "<|im_end|>")  # ids 0 to 3

CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

CORPUS = (
    "The capital of France is Paris, and the capital of Japan is Tokyo. It's 9,712 km from one to the other.",
    "A user asks the assistant a question; the system says how to answer. Hello there, hello world!",
    "def mean(values):\n    total = sum(values)\n\n    return total / len(values)  # 1234567890\n",
    "Un café naïve à côté de l'église. Grüße aus München. Привет, как дела? 東京は日本の首都です。 🙂🙂 👍🏽",
    "Mixtures of experts route each token through several small networks, which quantize well when they're wide.",
)


def save_tokenizer(folder, vocabulary=320, add_bos=True, template=CHAT_TEMPLATE, **components):
    """Saves and returns a byte-level BPE tokenizer of at most `vocabulary` tokens, which must be 260 or more.

    `components` replace parts of the pipeline, such as `normalizer` or `pre_tokenizer`.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    for name, component in components.items():
        setattr(tokenizer, name, component)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=list(SPECIAL_TOKENS), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return save_pipeline(folder, tokenizer, add_bos, template)


def save_pipeline(folder, tokenizer, add_bos=True, template=CHAT_TEMPLATE):
    if add_bos:
        bos = (BOS, tokenizer.token_to_id(BOS))
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[bos])
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    settings |= {"add_bos_token": add_bos, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    return tokenizer
