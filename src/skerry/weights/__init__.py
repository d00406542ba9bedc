"""A model's weights: what each is called and is for, and how to get its bytes."""

from skerry.weights.parts import Part, computed, gathered, picked, picked_columns, picked_rows, row_count, transposed
from skerry.weights.weight import Role, Weight

__all__ = [
    "Part",
    "Role",
    "Weight",
    "computed",
    "gathered",
    "picked",
    "picked_columns",
    "picked_rows",
    "row_count",
    "transposed",
]
