"""AutoRound's own export, which packs as GPTQ or AWQ does and may give each module its own bits and groups."""

from skerry.layouts import awq, gptq
from skerry.layouts.modules import Layout
from skerry.layouts.options import Options

_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_GPTQ_V1 = ("auto_round:auto_gptq", "auto_round:gptq", "auto")
_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel")


def read_layout(options: Options) -> Layout:
    options.forbid("rotation_config", "hadamard_config", "transform_config", "spinquant_config")
    older = "packing_format" not in options and options.get("backend", "auto") != "auto"
    packing = options.choice("backend" if older else "packing_format", (*_GPTQ_V1, *_GPTQ_V2, *_AWQ), "auto")
    overrides = [each for each in options.tables("extra_config") if each.get("bits") not in (16, 32)]
    for each in (options, *overrides):
        each.choice("data_type", ("int", "int_sym", "int_asym"), "int")
        each.choice("act_bits", (16, 32), 16)
        if packing in _AWQ:
            each.choice("bits", (4,), 4)
    schemes = gptq.Schemes.read(options, overrides)
    if packing in _AWQ:
        return awq.layout(schemes)
    return gptq.layout(schemes, "less one" if packing in _GPTQ_V1 else "true")
