"""An answer as a tree whose leaves know how sure they are, and where they stand in the document."""

import unicodedata
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import regex

from hf_ext.grammar.schema.spans import Path
from hf_ext.sources import Stretch

# A gap between digits stays, and so do a minus and the last sign of C#.
_IGNORED = regex.compile(r"((?<=\d)[\p{P}\p{Z}\p{C}]+(?=\d))|(?!^-\d|#\Z)[\p{P}\p{Z}\p{C}]")


@dataclass(frozen=True)
class Leaf:
    """A scalar, or an empty list or object. One that is `omitted` stands for a key that is left out."""

    value: Any
    confidence: float
    span: Stretch | None = None
    omitted: bool = False

    @property
    def is_absent(self) -> bool:
        return self.value is None or self.value == []


class Variant(dict[str, Any]):
    """An object whose members belong together, such as one branch of a union."""


Tree = Leaf | dict[str, "Tree"] | list["Tree"] | tuple["Tree", ...]  # a tuple's items each have their own meaning


def leaves_of(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(tree, Leaf):
        yield path, tree
    else:
        for key, inner in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves_of(inner, (*path, key))


def data_of(tree: Tree) -> Any:
    if isinstance(tree, Leaf):
        return tree.value
    if isinstance(tree, dict):
        return {key: data_of(inner) for key, inner in tree.items() if not (isinstance(inner, Leaf) and inner.omitted)}
    return list(map(data_of, tree))


def comparable(value: Any) -> Hashable:
    """Equal for strings that differ only in case, spaces and punctuation, and for numbers of one value."""
    if isinstance(value, str):
        folded = unicodedata.normalize("NFKC", value).casefold()
        return _IGNORED.sub(lambda found: " " if found[1] else "", folded.replace("−", "-")) or folded.strip()
    if isinstance(value, dict):
        return frozenset((key, comparable(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return tuple(map(comparable, value))
    return ("flag", value) if isinstance(value, bool) else value
