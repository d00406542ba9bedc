"""Copies of a tree of layers with some nodes changed."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from skerry.weights import Weight

Tree = TypeVar("Tree")


def rebuilt(tree: Tree, change: Callable[[Any], Any]) -> Tree:
    """`change` sees each node after its children. What is unchanged stays the same object, as backends bind by that."""
    node: Any = tree
    if isinstance(node, tuple):
        items = tuple(rebuilt(item, change) for item in node)
        node = node if all(new is old for new, old in zip(items, node, strict=True)) else items
    elif is_dataclass(node) and not isinstance(node, Weight | type):
        children = {field.name: getattr(node, field.name) for field in fields(node)}
        changed = {name: new for name, old in children.items() if (new := rebuilt(old, change)) is not old}
        node = replace(node, **changed) if changed else node
    result: Tree = change(node)
    return result


def with_weights(tree: Tree, others: Mapping[Weight, Weight]) -> Tree:
    """The same layers, with these weights in place of their own."""
    return rebuilt(tree, lambda node: others.get(node, node) if isinstance(node, Weight) else node)
