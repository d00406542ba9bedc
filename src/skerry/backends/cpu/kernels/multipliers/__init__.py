"""The product's innermost work: one tile of weights times a few tokens, in registers."""

from skerry.backends.cpu.kernels.multipliers.blocks import IntegerMultiplier
from skerry.backends.cpu.kernels.multipliers.floats import Float8Multiplier, FloatMultiplier
from skerry.backends.cpu.kernels.multipliers.grouped import GroupedMultiplier
from skerry.backends.cpu.kernels.multipliers.work import Cell, Multiplier, TileWork
from skerry.backends.cpu.kernels.tiles import FloatTile, GroupedTile, Tile
from skerry.backends.cpu.vector import Kernel

__all__ = ["Cell", "Multiplier", "TileWork", "multiplier_for"]


def multiplier_for(k: Kernel, tile: Tile, slots: int) -> Multiplier:
    if isinstance(tile, FloatTile):
        return FloatMultiplier(k, tile)
    if isinstance(tile, GroupedTile):
        return (Float8Multiplier if tile.strip.element == "e4m3" else GroupedMultiplier)(k, tile, slots)
    return IntegerMultiplier(k, tile, slots)
