"""Instruction sets that this processor lacks must at least compile, and a new one must need only its row."""

from dataclasses import replace

import pytest

from skerry.backends.cpu.kernels.activations import TokenBytes, encoding_for
from skerry.backends.cpu.kernels.attention import attend
from skerry.backends.cpu.kernels.attention_items import AttentionShape
from skerry.backends.cpu.kernels.centres import place_centres
from skerry.backends.cpu.kernels.embedding import embed
from skerry.backends.cpu.kernels.matmul import matmul
from skerry.backends.cpu.kernels.preparation import Preparation, prepare
from skerry.backends.cpu.kernels.product import product
from skerry.backends.cpu.kernels.repack import repack
from skerry.backends.cpu.kernels.rotation import RotationShape, rotate_and_cache
from skerry.backends.cpu.kernels.routing import route
from skerry.backends.cpu.kernels.rows import RowSteps, rows
from skerry.backends.cpu.kernels.scheduling import follow, lead
from skerry.backends.cpu.kernels.sorting import sort_by_expert, tally_choices
from skerry.backends.cpu.kernels.tiles import layout_of
from skerry.backends.cpu.vector import INSTRUCTION_SETS, object_code, runnable
from skerry.cache.codes import CodedHead
from skerry.formats import FORMATS, GGUF_FORMATS
from skerry.ops import Activation, ExpertGroups, Routing
from tests.cpu import test_products
from tests.cpu.test_grouped_products import CASES

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
CODES = CodedHead.in_four_bits(80, 80, centred=True, turning=True)


def kernels_for(isa, formats):
    layouts = [layout_of(format) for format in formats]
    encodings = tuple(dict.fromkeys(encoding_for(layout, isa) for layout in layouts))
    return [
        *((generate, layout) for layout in layouts for generate in (product, repack, embed)),
        (prepare, Preparation(100, 128, TokenBytes(64))),
        (matmul, Activation()),
        (rows, RowSteps(768, 3, True, True, encodings)),
        (route, Routing(60, 4, "sigmoid", groups=ExpertGroups(4, 2, 2)), True),
        (tally_choices, 60, 4),
        (sort_by_expert, 60, 4),
        (rotate_and_cache, RotationShape(3, 80, 19, True, True, True)),
        (attend, AttentionShape(3, 80, 16)),
        (rotate_and_cache, RotationShape(3, 80, 19, True, True, True, codes=CODES)),
        (place_centres, CODES, 19, True, True),
        (attend, AttentionShape(3, 80, 16, codes=CODES, pairs=19)),
        (lead,),
        (follow,),
    ]


@pytest.mark.parametrize(
    "foreign", [isa for isa in INSTRUCTION_SETS.values() if isa not in runnable()], ids=lambda isa: isa.name
)
def test_every_kernel_compiles(foreign):
    formats = (*FORMATS.values(), GGUF_FORMATS["IQ2_XS"], CASES["4 bits"], CASES["FP8"])
    for generate, *parameters in kernels_for(foreign, formats):
        code = object_code(foreign, generate, *parameters)
        assert not code.startswith(b"\x7fELF") or code[18] == ELF_MACHINES[foreign.architecture]


@pytest.mark.skipif(INSTRUCTION_SETS["avx2"] not in runnable(), reason="needs x86-64")
def test_a_row_that_the_table_lacks_works_as_it_is(store, rng):
    ssse3 = replace(
        INSTRUCTION_SETS["portable"],
        name="ssse3",
        architecture="x86_64",
        features=frozenset({"ssse3"}),
        byte_products="pairs",
        byte_dot="llvm.x86.ssse3.pmadd.ub.sw.128",
        word_dot="llvm.x86.sse2.pmadd.wd",
        byte_lookup="llvm.x86.ssse3.pshuf.b.128",
        register_constraint="x",
    )
    test_products.test_every_count_of_tokens_gives_the_exact_product_and_the_same_bits(
        ssse3, FORMATS["IQ4_NL"], store, rng
    )
