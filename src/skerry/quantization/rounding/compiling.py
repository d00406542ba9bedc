"""Compiling this package's kernels, which also draw on the encoder's generators."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from skerry.backends.cpu.vector import InstructionSet, Kernel, Native, compile_kernel
from skerry.disk_cache import source_digest


@dataclass(frozen=True)
class _Generator:
    generate: Callable[..., None]

    def __repr__(self) -> str:
        """This goes into the key of the cache on disk, which by itself follows only the source in this folder."""
        return f"{self.generate.__name__} {source_digest('quantization/encoder')}"


def kernel(isa: InstructionSet, generate: Callable[..., None], *parameters: Hashable) -> Native:
    return compile_kernel(isa, _rounding, _Generator(generate), *parameters)


def _rounding(k: Kernel, generator: _Generator, *parameters: Hashable) -> None:
    generator.generate(k, *parameters)
