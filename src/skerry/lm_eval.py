"""Skerry as a model of lm-eval. `python -m skerry.lm_eval` is lm-eval's command line with `--model skerry` added."""

import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar

import skerry
from skerry import extras
from skerry.api.answering.options import GenerationOptions
from skerry.api.load_options import Source
from skerry.api.model import Model
from skerry.disk_cache import digest
from skerry.errors import SkerryError
from skerry.progress import counted, progress_bar
from skerry.text.chat.history import render_history

try:
    import lm_eval.models  # noqa: F401  (lm-eval lists its own models only if no other came first)
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string
except ImportError as error:
    _MISSING = f"This needs lm-eval ({error}). {extras.how_to_install('eval')}"
    raise (SystemExit(f"Error: {_MISSING}") if __name__ == "__main__" else ImportError(_MISSING)) from None

_Item = TypeVar("_Item")
_AT_A_TIME = 256  # requests between reports of progress and entries in lm-eval's cache
_CUT = "skerry_continues_here"
_DEFAULT_DEVICE = "cuda:0"  # what lm-eval's command line passes when it is given none


@register_model("skerry")
class SkerryLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a loaded model, or anything that `skerry.load` takes, with its options as keywords.

    The other arguments mean what they do for lm-eval's Hugging Face model.
    """

    def __init__(
        self,
        pretrained: Model | Source | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        if pretrained is None:
            raise SkerryError("Name the model, as in --model_args pretrained=model.gguf.")
        if not isinstance(pretrained, Model):
            pretrained = skerry.load(pretrained, **{"context": max_length, **loading})
        elif loading:
            raise SkerryError(f"This model is loaded already. Give {', '.join(loading)} to skerry.load.")
        self.model, self.max_gen_toks = pretrained, max_gen_toks
        self.max_length = min(max_length or pretrained.context, pretrained.context)
        self._tokenizer, self._think_end = pretrained.tokenizer, think_end_token
        self._variables = {} if enable_thinking is None else {"enable_thinking": enable_thinking}

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Self:
        """lm-eval adds a batch size, which the engine chooses for itself, and a device."""
        device = (additional_config or {}).get("device")
        return cls(**({} if device in (None, _DEFAULT_DEVICE) else {"device": device}) | arg_dict)

    @property
    def eot_token_id(self) -> int:
        token = self._tokenizer.named_ids.get("eos_token", min(self.model.text.end_tokens, default=None))
        if token is None:
            raise SkerryError("This task needs a BOS or EOS token to start from, and the tokenizer names neither.")
        return token

    @property
    def prefix_token_id(self) -> int:
        bos = self._tokenizer.named_ids.get("bos_token")
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        """lm-eval keeps rendered prompts under this name."""
        template = self.model.text.template
        inputs = [template and dict(template.sources), dict(self._tokenizer.named_tokens), self._variables]
        return f"skerry-{digest(inputs)}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise SkerryError("Skerry takes no template's name. For another one, add chat_template=FILE to model_args.")
        return self.model.text.require_template().source(None) if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open for the model to continue."""
        template = self.model.text.require_template()
        if add_generation_prompt:
            return render_history(template, chat_history, None, self._variables)
        *earlier, last = chat_history
        marked = [*earlier, last | {"content": f"{last['content']}{_CUT} "}]
        prompt, found, rest = render_history(template, marked, None, self._variables, open_turn=False).rpartition(_CUT)
        if not found:
            raise SkerryError("This model's chat template does not show the last message, so it cannot be continued.")
        return prompt if rest.startswith(" ") else prompt.rstrip()  # a template that trims messages trims this one

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids, opening = self._tokenizer.encode_shielded(string), self._tokenizer.prefix
        return ids if add_special_tokens is False or ids[: len(opening)] == opening else opening + ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        results: list[tuple[float, bool]] = []
        for part in _in_parts("Scoring", requests, not disable_tqdm):
            scores = self.model.likelihoods([self._fitted(prompt, rest) for _, prompt, rest in part])
            for (key, _, _), score in zip(part, scores, strict=True):
                results.append((score.log_probability, score.greedy))
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def _fitted(self, prompt: list[int], continuation: list[int]) -> tuple[list[int], list[int]]:
        """lm-eval's tasks count on a long prompt losing its start."""
        if len(continuation) > self.max_length:
            raise SkerryError(
                f"A continuation has {len(continuation)} tokens, and the context holds {self.max_length}. "
                "Raise max_length if the model allows."
            )
        return (prompt or [self.prefix_token_id])[len(continuation) - self.max_length - 1 :], continuation

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, make_disjoint_window(pair))
            for index, request in enumerate(requests)
            for pair in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        scores = self._loglikelihood_tokens([(None, prompt, rest) for _, (prompt, rest) in windows], disable_tqdm)
        totals = [0.0] * len(requests)
        for (index, _), (score, _) in zip(windows, scores, strict=True):
            totals[index] += score
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        answers: list[str] = []
        for part in _in_parts("Answering", requests, not disable_tqdm):
            batches: dict[tuple[str, int], list[int]] = defaultdict(list)
            repeats: Counter[tuple[str, str]] = Counter()
            for index, (prompt, settings) in enumerate(request.args for request in part):
                repeats[prompt, repr(settings)] += 1  # a batch has one seed, so each repeat goes in another
                batches[repr(settings), repeats[prompt, repr(settings)]].append(index)
            done: dict[int, str] = {}
            for indices in batches.values():
                texts = self._generate([part[index].args[0] for index in indices], part[indices[0]].args[1])
                done.update(zip(indices, texts, strict=True))
            for index, request in enumerate(part):
                answers.append(done[index])
                self.cache_hook.add_partial("generate_until", request.args, done[index])
        return answers

    def _generate(self, prompts: list[str], settings: dict[str, Any]) -> list[str]:
        given: Any = {"temperature": 0.0, "seed": random.getrandbits(32)}  # lm-eval's --seed has seeded `random`
        given |= normalize_gen_kwargs(settings, self.max_gen_toks)
        until, most = [text for text in given.pop("until") if text], given.pop("max_gen_toks")
        if given.pop("do_sample") and "temperature" not in settings:
            given["temperature"] = None
        if given.get("num_beams") == 1:
            del given["num_beams"]
        if most >= self.max_length:
            raise SkerryError(
                f"An answer of {most} tokens leaves no room for a prompt in a context of {self.max_length}. "
                "Lower max_gen_toks, or raise max_length."
            )
        options: GenerationOptions = given | {"max_tokens": most, "stop": None if self._think_end else until}
        ids = [self.tok_encode(prompt)[most - self.max_length :] or [self.prefix_token_id] for prompt in prompts]
        spellings = {token: spelling for spelling, token in self._tokenizer.control_tokens.items()}
        answers = []
        for completion in self.model.generate_batch(ids, **options):
            text = postprocess_generated_text(completion.text, until, self._think_end)
            for token in spellings.keys() & completion.tokens:
                text = text.replace(spellings[token], "")
            answers.append(text)
        return answers


def _in_parts(verb: str, requests: Sequence[_Item], shown: bool) -> Iterator[Sequence[_Item]]:
    with progress_bar(f"{verb} {counted(len(requests), 'request')}", len(requests), shown) as advance:
        for start in range(0, len(requests), _AT_A_TIME):
            yield (part := requests[start : start + _AT_A_TIME])
            advance(len(part))


def main() -> None:
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except SkerryError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
