"""YAML as plain values, with the place of every key, and without YAML 1.1's surprises (`no`, `010`, `1:30`)."""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from robaudit.errors import InputError
from robaudit.spec.base import NUMBER, Numeral, parse_number

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 40
MAX_NODES = 200_000

KeyPath = tuple[str | int, ...]
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,29})")


@dataclass(frozen=True, order=True)
class Place:
    source: str
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}:{self.column}" if self.line else self.source


@dataclass
class Document:
    source: str
    value: Any = None
    key_places: dict[KeyPath, Place] = field(default_factory=dict)
    value_places: dict[KeyPath, Place] = field(default_factory=dict)
    problems: list[tuple[Place, str]] = field(default_factory=list)

    def place(self, path: KeyPath, *, of_key: bool = False) -> Place:
        """Where a value or its key stands; for one that is absent, where its nearest parent does."""
        if not of_key and path in self.value_places:
            return self.value_places[path]
        parents = (path[:length] for length in range(len(path), -1, -1))
        return next((self.key_places[parent] for parent in parents if parent in self.key_places), Place(self.source))


def read_document(path: Path) -> Document:
    try:
        if path.is_fifo():  # It would be empty when it is read again.
            raise InputError(f"{path}: is a pipe; save the spec as a file")
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); give the path of a YAML file") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path}: is over the limit of {MAX_BYTES >> 20} MiB for a spec; is it the right file?")
    return parse_document(text, str(path))


def parse_document(text: str | bytes, source: str) -> Document:
    document = Document(source)
    try:
        root = _Composer(text, source).get_single_node()
    except yaml.MarkedYAMLError as error:
        place = _place(source, error.problem_mark)
        raise InputError(f"{place}: not valid YAML: {error.problem}; {_syntax_hint(error)}") from None
    except yaml.YAMLError:
        fix = "save a spec as UTF-8, or write one for a model and its data with `robaudit init`"
        raise InputError(f"{source}: is not UTF-8 text; {fix}") from None
    except (ValueError, OverflowError):  # PyYAML lets these through for an escape or a version that is out of range.
        raise InputError(f"{source}: not valid YAML; put text that has a backslash in single quotes") from None
    if root is not None:
        document.key_places[()] = _place(source, root.start_mark)
        document.value = _Converter(document).convert(root, ())
    return document


def _syntax_hint(error: yaml.MarkedYAMLError) -> str:
    story = f"{error.context} {error.problem}"
    if "block scalar" in story or "'>'" in story:
        return 'put a comparison in quotes, like ">= 0.45"'
    if "\\t" in story:
        return "indent with spaces, not tabs"
    if "single document" in story:
        return "keep one spec in a file"
    return "check the indentation, quotes and brackets here and on the line before"


def _place(source: str, mark: Any) -> Place:
    return Place(source, mark.line + 1, mark.column + 1) if mark else Place(source)


class _Composer(yaml.SafeLoader):
    """Checks the limits as it reads, and counts an alias as all that it stands for."""

    def __init__(self, text: str | bytes, source: str) -> None:
        super().__init__(text)
        self._source, self._depth, self._nodes, self._characters = source, 0, 0, 0
        self._sizes: dict[yaml.Node, tuple[int, int, int]] = {}
        """Of each finished node: its levels, nodes and characters."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, nodes, characters = self.peek_event(), self._nodes, self._characters  # type: ignore[no-untyped-call]
        self._depth += 1
        self._check(event, 0)
        node = super().compose_node(parent, index)
        assert node
        if isinstance(event, yaml.AliasEvent):
            levels, *more = self._sizes.get(node, (MAX_DEPTH, 0, 0))  # One that is not finished contains itself.
            self._nodes, self._characters = nodes + more[0], characters + more[1]
            self._check(event, levels)
        else:
            text = node.value if isinstance(node, yaml.ScalarNode) else ""
            if not text.isascii() and re.search("[\ud800-\udfff]", text):
                node.value = text.encode("utf-16", "surrogatepass").decode("utf-16")  # as JSON spells an emoji
            items = node.value if isinstance(node, yaml.CollectionNode) else ()
            children = itertools.chain(*items) if isinstance(node, yaml.MappingNode) else items
            levels = max((1 + self._sizes[child][0] for child in children), default=0)
            self._nodes, self._characters = self._nodes + 1, self._characters + len(text)
            self._sizes[node] = levels, self._nodes - nodes, self._characters - characters
        self._depth -= 1
        return node

    def _check(self, event: Any, levels_below: int) -> None:
        if self._depth + levels_below > MAX_DEPTH:
            limit = f"{MAX_DEPTH} levels of nesting"
        elif self._nodes > MAX_NODES:
            limit = f"{MAX_NODES:,} keys and values"
        elif self._characters > MAX_BYTES:
            limit = f"{MAX_BYTES >> 20} MiB"
        else:
            return
        place = _place(self._source, event.start_mark)
        raise InputError(f"{place}: the spec passes the limit of {limit}, with aliases expanded; shorten it")


@dataclass
class _Converter:
    document: Document

    def convert(self, node: yaml.Node, path: KeyPath) -> Any:
        place = self.document.value_places[path] = _place(self.document.source, node.start_mark)
        if not re.fullmatch(r"tag:yaml\.org,2002:\w+", node.tag):
            self.document.problems.append((place, f"the tag {node.tag!r} is not supported; remove it"))
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            for position, item in enumerate(node.value):
                self.document.key_places[(*path, position)] = _place(self.document.source, item.start_mark)
            return [self.convert(item, (*path, position)) for position, item in enumerate(node.value)]
        return _scalar(node.value) if isinstance(node, yaml.ScalarNode) and node.style is None else node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            key, place = key_node.value, _place(self.document.source, key_node.start_mark)
            if not isinstance(key, str):
                self.document.problems.append((place, "a key must be plain text; check the brackets"))
            elif key in own:
                first = self.document.key_places[(*path, key)].line
                self.document.problems.append((place, f"duplicate key {key!r}, first on line {first}; keep one"))
            elif key == "<<":
                for source in reversed(value_node.value) if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if isinstance(source, yaml.MappingNode):
                        merged |= self.convert(source, path)
                    else:
                        self.document.problems.append((place, "'<<' merges only mappings; give it one's alias"))
            else:
                self.document.key_places[(*path, key)] = place
                own[key] = self.convert(value_node, (*path, key))
        return merged | own


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if len(text) < 100 and NUMBER.fullmatch(text):
        try:
            numeral = Numeral(parse_number(text))
        except ValueError:  # such as 1/0: the field that wants a number says so
            return text
        numeral.text = text
        return numeral
    return text
