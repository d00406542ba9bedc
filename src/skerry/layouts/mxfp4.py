"""MXFP4 as gpt-oss publishes it: `X_blocks` is [..., outputs, blocks, 16] and `X_scales` has a byte for each block."""

from dataclasses import replace

import numpy as np

from skerry.checkpoints import StoredTensor
from skerry.formats import MXFP4
from skerry.layouts.modules import Layout, Modules, powers_of_two
from skerry.layouts.options import Options

SCALE_TYPES = ("U8", "F8_E8M0")


def read_layout(options: Options) -> Layout:
    return _convert_all


def _convert_all(modules: Modules) -> None:
    for name in modules.with_suffix("_blocks"):
        codes = modules.take(f"{name}_blocks", ("U8",))
        if len(codes.shape) < 3 or codes.shape[-1] != 16:
            modules.misshapen(codes, "rows of blocks of 16 bytes")
        add(modules, f"{name}.weight", codes, modules.take(f"{name}_scales", SCALE_TYPES, codes.shape[:-1]))


def add(modules: Modules, name: str, codes: StoredTensor, scales: StoredTensor) -> None:
    """`codes` has 16 bytes for each scale, with neighbouring columns in a byte."""
    blocks, by_block = scales.shape[-1], replace(codes, shape=(codes.nbytes // 16, 16))

    def read(first: int, stop: int) -> np.ndarray:
        # ggml's byte j holds columns j and j + 16.
        low, high = by_block.rows(first * blocks, stop * blocks).view("u8").T
        nibbles = np.uint64(0x0F0F0F0F0F0F0F0F)
        even, odd = low & nibbles | (high & nibbles) << 4, low >> 4 & nibbles | high & ~nibbles
        stored = np.empty((len(low), MXFP4.block_bytes), np.uint8)
        stored[:, 0] = powers_of_two(scales, scales.rows(first, stop)).ravel()
        pairs = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
        stored[:, 1:] = pairs.view(np.uint8).reshape(-1, 16)
        return stored.reshape(stop - first, -1)

    modules.add(name, codes, MXFP4, (*scales.shape[:-1], 32 * blocks), read)
