"""From a generator to machine code in this process, by way of a cache on disk."""

import ctypes
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from skerry.backends.cpu.vector.instruction_sets import InstructionSet, host_architecture
from skerry.backends.cpu.vector.kernel import ARGUMENTS, SYMBOL, Kernel
from skerry.backends.cpu.vector.memory import as_word
from skerry.disk_cache import cache_folder, digest, files, source_digest
from skerry.machine import lock_that_survives_forks

Parameters = ParamSpec("Parameters")
_SHARED_SOURCES = (
    "backends/cpu/vector",
    "backends/cpu/kernels",
    "formats",
    "cache",
    "ops",
)  # all that a generator may draw on beyond its own folder
_CALLABLE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * ARGUMENTS)
_LLVM_LOCK = lock_that_survives_forks()  # LLVM's default context serves one thread at a time


class Native:
    """A loaded kernel. Calls release the GIL, and an array argument stands for its address."""

    def __init__(self, library: Any, name: str) -> None:
        self._library = library  # owns the code
        self.name = name
        self.address: int = library[SYMBOL]
        self._function = _CALLABLE(self.address)

    def __call__(self, *arguments: int | np.ndarray) -> int:
        result: int = self._function(*map(as_word, arguments), *[0] * (ARGUMENTS - len(arguments)))
        return result


def compile_kernel(
    isa: InstructionSet,
    generate: Callable[Concatenate[Kernel, Parameters], None],
    *parameters: Parameters.args,
    **named: Parameters.kwargs,
) -> Native:
    """The kernel that `generate` writes for these parameters, which must be hashable and told apart by `repr`."""
    load: Callable[..., Native] = _load
    with _LLVM_LOCK:
        return load(isa, generate, *parameters, **named)


def object_code(isa: InstructionSet, generate: Callable[..., None], *parameters: object, **named: object) -> bytes:
    """Compile for any instruction set, whether or not this processor can run it."""
    k = Kernel(isa)
    generate(k, *parameters, **named)
    machine = _target_machine(isa)
    module = llvm.parse_assembly(k.finish())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # generators do these
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@functools.cache
def _load(isa: InstructionSet, generate: Callable[..., None], /, *parameters: object, **named: object) -> Native:
    folders = (*_SHARED_SOURCES, Path(inspect.getfile(generate)).parent)
    identity = (
        [source_digest(folder) for folder in folders],
        (generate.__module__, generate.__qualname__, parameters, named),
        (isa.name, llvm.get_process_triple(), llvmlite.__version__),
    )
    key = digest(identity)
    path = cache_folder() / "kernels" / f"{generate.__name__}-{key}.o"
    if not (code := bytes(files.load(path) or b"")):
        code = object_code(isa, generate, *parameters, **named)
        files.save(path, code)
    linker = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(SYMBOL)
    return Native(linker.link(_jit(), key), generate.__name__)


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@functools.cache
def _jit() -> Any:
    _initialize()
    return llvm.create_lljit_compiler()


@functools.cache
def _target_machine(isa: InstructionSet) -> Any:
    _initialize()
    native = isa.architecture in (None, host_architecture())
    target = llvm.Target.from_triple(llvm.get_process_triple() if native else f"{isa.architecture}-unknown-linux-gnu")
    # Without this hint LLVM splits vpdpwssd in two, to shorten a chain that the kernels' many sums already hide.
    hints = ["fast-dpwssd"] if isa.architecture == "x86_64" else []
    features = ",".join(f"+{feature}" for feature in (*sorted(isa.features), *hints))
    return target.create_target_machine(features=features, opt=3, jit=True)
