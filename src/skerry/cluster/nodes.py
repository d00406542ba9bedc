"""The nodes that Ray knows, and their failures in words."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from skerry.cluster.splitting import Node
from skerry.errors import SkerryError

NO_NODES = "No node of the Ray cluster has a CPU. Add one with `ray start --address`, without --num-cpus 0."


def live_nodes() -> list[Node]:
    """Those that take work, in an order that lasts, with this process's own last."""
    records = [record for record in ray.nodes() if record["Alive"] and record["Resources"].get("CPU")]
    names, machines = Counter(map(_name, records)), Counter(map(_machine, records))
    nodes = [
        Node(
            record["NodeID"],
            _name(record) + (f"-{record['NodeID'][:6]}" if names[_name(record)] > 1 else ""),
            *_machine(record),
            max(int(record["Resources"]["CPU"]), 1),
            int(record["Resources"].get("memory", 0)) or None,
            machines[_machine(record)],
        )
        for record in records
    ]
    own = ray.get_runtime_context().get_node_id()
    return sorted(nodes, key=lambda node: (node.id == own, node.name))


def _name(record: dict[str, Any]) -> str:
    """Ray's name for a node is its address, unless it was given one."""
    is_named = record["NodeName"] not in ("", record["NodeManagerAddress"])
    return str(record["NodeName" if is_named else "NodeManagerHostname"])


def _machine(record: dict[str, Any]) -> tuple[str, str]:
    return record["NodeManagerHostname"], record["NodeManagerAddress"]


def placed_on(node: Node, or_elsewhere: bool = False) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node.id, soft=or_elsewhere)


class Lost(SkerryError):
    """A node, or Skerry's process on it, is gone."""


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Goes round `ray.get`."""
    try:
        yield
    except RayTaskError as error:
        raise SkerryError(f"On {node}: {in_words(error.cause)}") from None
    except OutOfMemoryError:
        raise Lost(f"Ray stopped Skerry on {node}, which ran short of memory. Give a smaller --memory.") from None
    except RayError as error:
        if "ImportError" in str(error) or "No module named" in str(error):
            raise SkerryError(f"Skerry is not installed on {node}, or is another version. Install the same.") from None
        raise Lost(f"The cluster lost {node}, or Skerry's process on it.") from None


def in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, SkerryError) else f"Skerry failed with {type(error).__name__}: {error}"
