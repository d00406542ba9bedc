"""Rewrites a parsed template, so that the steps for which Jinja's sandbox has no hook also report to the budget."""

from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from skerry.text.sandbox.budget import refuse

# Jinja's compiler takes time in proportion to each of these, times the template's length.
MAX_NAMES = 2**9
MAX_NESTING = 2**4  # of loops, macros and other blocks with variables of their own

_SCOPES = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock, nodes.With, nodes.Scope)
_UNSUPPORTED = (nodes.Extends, nodes.Block, nodes.Include, nodes.Import, nodes.FromImport, nodes.EvalContextModifier)


def _through(hook: str, node: nodes.Node) -> nodes.Node:
    """`hook` names a function of the environment, which gets the node's value and gives the one to use."""
    return nodes.Filter(node, f"environment {hook}", [], [], None, None, lineno=node.lineno)


class Metering(NodeTransformer):
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._nesting = 0

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        if isinstance(node, _UNSUPPORTED):
            refuse("uses extends, block, include, import or autoescape, which Skerry does not run")
        self._nesting += isinstance(node, _SCOPES)
        if isinstance(node, nodes.Name | nodes.NSRef | nodes.Macro):
            self._names.add(node.name)
        if self._nesting > MAX_NESTING or len(self._names) > MAX_NAMES:
            refuse(f"has more than {MAX_NAMES} variables, or loops and macros nested more than {MAX_NESTING} deep")
        super().generic_visit(node)
        self._nesting -= isinstance(node, _SCOPES)
        if spread := getattr(node, "dyn_args", None):
            node.dyn_args = _through("spread", spread)  # type: ignore[attr-defined]
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_through("printed", child) for child in node.nodes]  # type: ignore[misc]
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("each", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through("concatenated", nodes.Tuple(node.nodes, "load", lineno=node.lineno))

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _through("kept", node) if isinstance(node.arg, nodes.Slice) else node

    def visit_Compare(self, node: nodes.Expr) -> nodes.Node:
        return _through("timed", self.generic_visit(node))

    visit_Test = visit_Compare

    def visit_List(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        if getattr(node, "ctx", "load") != "load":
            return node
        return _through("queue" if isinstance(node, nodes.List) and not node.items else "measured", node)

    visit_Tuple = visit_Dict = visit_List
