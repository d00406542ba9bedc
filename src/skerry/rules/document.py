"""A YAML file as a bounded tree whose values are all text and know their lines.

Nothing is constructed from tags, and nothing is typed by its looks: `010` is not eight, and `no` is not false.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from skerry.errors import SkerryError, did_you_mean
from skerry.user_files import reading

MOST_BYTES = 1 << 20
MOST_VALUES = 100_000  # with every alias written out
MOST_DEPTH = 16
_CHARACTERS_PER_VALUE = 32  # a long text counts as several, or aliases could multiply it without limit
_ADVICE = (
    ("alias", " Put quotes round a pattern that starts with *."),
    ("nesting", f" A rule file may nest {MOST_DEPTH} levels deep."),
    ("escape", " Single quotes keep a backslash as it is."),
    ("cannot start any token", " Indent with spaces, and put quotes round a value that starts with a symbol."),
)
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # only libyaml takes a tab where YAML allows one


@dataclass(frozen=True)
class Node:
    path: Path
    line: int
    value: "Value"
    size: int = 1  # in values, with its aliases written out

    @property
    def origin(self) -> str:
        return f"{self.path.name}:{self.line}"

    def error(self, message: str) -> SkerryError:
        return SkerryError(f"{self.path}, line {self.line}: {message}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this line in front of an error."""
        try:
            yield
        except SkerryError as error:
            raise self.error(str(error)) from None

    def text(self, key: str) -> str:
        if not isinstance(self.value, str) or not self.value.strip():
            raise self.error(f"{key} needs one value.")
        return self.value

    def whole_number(self, key: str) -> int:
        text = self.text(key).strip().replace("_", "")
        if not (text.isascii() and text.isdigit() and len(text) < 16):
            raise self.error(f"{key} must be a whole number of 0 or more, not {text[:80]!r}.")
        return int(text)

    def truth(self, key: str) -> bool:
        text = self.text(key).strip().lower()
        if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            raise self.error(f"{key} must be true or false, not {text[:80]!r}.")
        return text in ("true", "yes", "on", "1")

    def one_or_more(self, key: str) -> list["Node"]:
        if self.value == []:
            raise self.error(f"{key} needs a value.")
        return self.value if isinstance(self.value, list) else [self]

    def pairs(self, what: str) -> dict[str, tuple["Node", "Node"]]:
        """Each key as it was written and its value, by the key in lower case."""
        if not isinstance(self.value, dict):
            raise self.error(f"{what} must be a mapping of keys to values.")
        return self.value

    def entries(self, what: str, known: Collection[str] | None = None) -> dict[str, "Node"]:
        for key, (node, _) in self.pairs(what).items():
            if known is not None and key not in known:
                raise node.error(
                    f"{what} has no key {key[:80]!r}.{did_you_mean(key, known)} The keys are {', '.join(known)}."
                )
        return {key: value for key, (_, value) in self.pairs(what).items()}


Value = str | list[Node] | dict[str, tuple[Node, Node]] | None  # a mapping holds each key's node and its value's


def read_document(path: Path) -> Node:
    with reading(path, "the rule file"), path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)  # YAML has its own rules for encodings and line ends
    if len(data) > MOST_BYTES:
        raise SkerryError(f"{path} is larger than the {MOST_BYTES >> 20} MiB that a rule file may be. Check the path.")
    try:
        return _Composer(path, yaml.parse(data, _PARSER)).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, data, error) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise SkerryError(f"{path} is not UTF-8 text. A rule file is YAML; check the path, or convert it.") from None


def _syntax_error(path: Path, data: bytes, error: yaml.MarkedYAMLError) -> SkerryError:
    """It quotes the line with escapes, which show a tab or a non-breaking space."""
    mark = error.context_mark if "simple key" in str(error.context) else error.problem_mark  # a : is missed too late
    index = mark.line if mark else 0
    shown = "".join(f" in {line.decode(errors='replace')[:80]!r}" for line in data.splitlines()[index : index + 1])
    advice = next((advice for word, advice in _ADVICE if word in f"{error.context} {error.problem}"), "")
    return Node(path, index + 1, None).error(f"This is not valid YAML: {error.problem}{shown}.{advice}")


class _Composer:
    def __init__(self, path: Path, events: Iterator[yaml.Event]) -> None:
        self._path, self._events = path, events
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def document(self) -> Node:
        roots = [self._node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            raise roots[1].error("A rule file is one YAML document. Remove the --- before this line.")
        return roots[0] if roots else Node(self._path, 1, None)

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        here = Node(self._path, event.start_mark.line + 1 if event.start_mark else 1, None)
        if depth > MOST_DEPTH:
            raise here.error(f"A rule file may nest {MOST_DEPTH} levels deep.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(f"*{event.anchor} is not defined. Put quotes round a pattern that starts with *.")
            self._count(self._anchors[event.anchor].size, here)
            return self._anchors[event.anchor]
        if (tag := getattr(event, "tag", None)) and not tag.endswith((":str", ":int", ":bool", ":seq", ":map")):
            raise here.error(f"A rule file takes no YAML tags, such as {tag[:80]}. Put quotes round the value.")
        before = self._values
        value: Value
        self._count(1, here)
        if isinstance(event, yaml.ScalarEvent):
            self._count(len(event.value) // _CHARACTERS_PER_VALUE, here)
            is_null = not event.style and event.value.lower() in ("", "~", "null")
            value = None if is_null else event.value
        else:
            items = []
            while isinstance(inner := next(self._events), yaml.NodeEvent):
                items.append(self._node(inner, depth + 1))
            value = _mapping(items) if isinstance(event, yaml.MappingStartEvent) else items
        node = Node(here.path, here.line, value, self._values - before)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, values: int, here: Node) -> None:
        self._values += values
        if self._values > MOST_VALUES:
            raise here.error(f"A rule file may hold {MOST_VALUES:,} values, counting what its aliases stand for.")


def _mapping(items: list[Node]) -> dict[str, tuple[Node, Node]]:
    """Keys are put in lower case. YAML's `<<` brings in the keys of other mappings that this one lacks."""
    entries: dict[str, tuple[Node, Node]] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        name = key.text("A key").strip().lower().replace("-", "_")
        if name in entries:
            raise key.error(f"{name[:80]} is given twice. Start each rule with a dash, and give each key once.")
        entries[name] = key, value
    for merged in entries.pop("<<")[1].one_or_more("<<") if "<<" in entries else ():
        entries = merged.pairs("What follows <<") | entries
    return entries
