"""Any bytes as a rule file, in either dialect, give a plan for a small model or a SkerryError.

From the repository's root: python -m fuzz.rule_files CORPUS_FOLDER -max_total_time=60
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["skerry.rules", "skerry.patterns", "skerry.planning", "regex"]):
    from skerry.api.sources import open_model
    from skerry.errors import SkerryError
    from skerry.planning import idle_rules, plan_formats
    from skerry.rules import document, fitting, ktransformers, read_rule_file, schema  # noqa: F401

MODEL = "tests/layouts/fixtures/ct_w8a8_static_moe"
OWN = r"""
- &first {match: {role: [router, head], name: "*[0-9].mlp.gate"}, format: F32, node: a}
- {<<: *first, match: {gguf_name: blk.*.attn_q.weight, layers: [0, 2-]}, prefill_threshold: 64}
- match: {regex: '^model\.layers\.(0|[1-9]{1,2})\.(?!self_attn).*(up|gate)_proj$'}
  format: w4a16_g32
  generate_device: cpu
  prefill_device: cuda:1
- {match: {}, format: Q4_K, dump: ~/dumps}
"""
KTRANSFORMERS = r"""
- match: {name: '^model\.layers\..*_proj$', class: torch.nn.Linear}
  replace:
    class: ktransformers.operators.linear.KTransformersLinear
    kwargs: {generate_op: KLinearMarlin, prefill_op: None, num_bits: 8, group_size: -1, generate_device: npu}
- match: {name: experts$}
  replace: {class: ktransformers.x.KTransformersExperts, kwargs: {prefill_device: cuda, dump_enable: on, dump_dir: d}}
  recursive: false
- match: {name: ^model$}
  replace:
    class: ktransformers.x.KQwen2MoeModel
    kwargs: {per_layer_prefill_intput_threshold: 0, transfer_map: {1: "cuda:1"}}
- {match: {class: m.Qwen3MoeRMSNorm}, replace: {class: default}}
"""


def main(corpus, *flags):
    model = open_model(MODEL)
    Path(corpus).mkdir(exist_ok=True)
    for name, seed in (("own", OWN), ("ktransformers", KTRANSFORMERS)):
        Path(corpus, name).write_text(seed)
        assert read_rule_file(Path(corpus, name)).fit(model).rules
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "rules.yaml")

        def try_bytes(data):
            path.write_bytes(data)
            with suppress(SkerryError):
                rules = read_rule_file(path, {"npu": "cpu"}).fit(model).rules
                assert len(plan_formats(model, None, rules)) == len(model.decoder.weights)
                idle_rules(model, rules)

        atheris.Setup([sys.argv[0], corpus, "-timeout=25", *flags], try_bytes)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
