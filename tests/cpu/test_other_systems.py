"""Kernels compile for macOS and Windows, and LLVM's JIT links them, here and without running them."""

import re
import struct

import llvmlite.binding as llvm

from skerry.backends.cpu.vector import INSTRUCTION_SETS, compiler, object_code
from skerry.backends.cpu.vector.kernel import SYMBOL
from skerry.engine.logprobs import rank_tokens
from skerry.engine.sampler import choose_token
from skerry.formats import FORMATS
from skerry.quantization.encoder.kernel import encode
from skerry.quantization.rounding.blocks import round_blocks
from skerry.quantization.rounding.ladder import Ladder
from tests.cpu.test_other_processors import kernels_for

# All that kernels may ask of libSystem, and of Windows' C runtime and ntdll.
MAC_EXPORTS = {"_memcpy", "_memmove", "_memset", "_bzero", "_memset_pattern16"}
WINDOWS_EXPORTS = {"memcpy", "memmove", "memset", "__chkstk"}
ELF_SYMBOLS, MACH_O_SYMBOLS, MACH_O_SEGMENT, MACH_O_PAGE_RELOCATION = 2, 2, 0x19, 3
OUTSIDE_THE_BACKEND = [
    (choose_token,),
    (rank_tokens,),
    (encode, FORMATS["F16"], FORMATS["Q4_K"]),
    (round_blocks, Ladder.of(FORMATS["Q4_K"]), 256, 32),
]


def name_at(strings, start):
    return re.match(rb"[^\0]*", strings[start:])[0].decode()


def mach_o_commands(code):
    at = 32
    for _ in range(struct.unpack_from("<I", code, 16)[0]):
        kind, size = struct.unpack_from("<II", code, at)
        yield kind, code[at + 8 : at + size]
        at += size


def mach_o_imports(code):
    at, count, strings, _ = struct.unpack("<4I", dict(mach_o_commands(code))[MACH_O_SYMBOLS])
    symbols = struct.iter_unpack("<IxB10x", code[at : at + 16 * count])
    return {name_at(code, strings + name) for name, section in symbols if not section}


def mach_o_relocations(code):
    sections = struct.iter_unpack("<56xII16x", dict(mach_o_commands(code))[MACH_O_SEGMENT][64:])
    return {code[at + 8 * index + 7] >> 4 for at, count in sections for index in range(count)}


def elf_imports(code):
    (at,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[at : at + 64 * count]))
    at, size, names = next(section[1:] for section in sections if section[0] == ELF_SYMBOLS)
    symbols = struct.iter_unpack("<I2xH16x", code[at : at + size])
    return {name_at(code, sections[names][1] + name) for name, section in symbols if name and not section}


def compiled_and_linked(monkeypatch, triple, isa, imports_of):
    compiler._initialize()
    features = ",".join(f"+{feature}" for feature in isa.features)
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features, opt=3, jit=True)
    monkeypatch.setattr(compiler, "_target_machine", lambda _: machine)
    jit = llvm.create_lljit_compiler(machine)
    kernels = [*kernels_for(isa, [FORMATS["Q4_K"], FORMATS["F16"]]), *OUTSIDE_THE_BACKEND]
    for index, (generate, *parameters) in enumerate(kernels):
        code = object_code(isa, generate, *parameters)
        linker = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(SYMBOL)
        if "__chkstk" in imports_of(code):
            linker.import_symbol("__chkstk", 1)
        assert linker.link(jit, str(index))[SYMBOL]
        yield code


def test_apple_silicon(monkeypatch):
    for code in compiled_and_linked(monkeypatch, "arm64-apple-darwin", INSTRUCTION_SETS["neon"], mach_o_imports):
        assert mach_o_imports(code) <= MAC_EXPORTS
        # These reach 4 GiB, and the JIT may put a kernel's constants further than that from its code.
        assert MACH_O_PAGE_RELOCATION not in mach_o_relocations(code)


def test_windows(monkeypatch):
    """The portable kernels are those that LLVM could hand to helper functions. llvmlite makes ELF on Windows too."""
    codes = compiled_and_linked(monkeypatch, "x86_64-pc-windows-msvc-elf", INSTRUCTION_SETS["portable"], elf_imports)
    assert {"__chkstk"} <= set().union(*map(elf_imports, codes)) <= WINDOWS_EXPORTS
