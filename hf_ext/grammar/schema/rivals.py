"""Which branches of a `oneOf` might share a value, without comparing every pair of a long list."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from hf_ext.grammar.schema.shapes import Claims, Object, Shape, Union, Values, identity


def rivals(branches: list[Union], listed: Callable[[Claims], list[Any] | None]) -> Iterator[list[int]]:
    """For each branch, the others that it is not told apart from by type, by value or by one required key."""
    objects = (shape for branch in branches for shape in branch.get("object", ()) if isinstance(shape, Object))
    tags = (key for shape in objects for key in shape.required if len(listed(shape.member(key)) or ()) == 1)
    tag = next(tags, None)

    def labels(kind: str, shape: Shape) -> list[str] | None:
        values = None
        if isinstance(shape, Values) and kind != "object":
            values = shape.values
        elif isinstance(shape, Object) and tag is not None and tag in shape.required:
            values = listed(shape.member(tag))
        return None if values is None else [*map(identity, values)]

    holders: dict[tuple[str, str], set[int]] = defaultdict(set)
    sought: list[set[tuple[str, str]]] = [set() for _ in branches]
    for index, branch in enumerate(branches):
        for kind, shapes in branch.items():
            for shape in shapes:
                found = labels(kind, shape)
                for label in ["any", *(["unlabelled"] if found is None else found)]:
                    holders[kind, label].add(index)
                sought[index] |= {(kind, label) for label in (["any"] if found is None else ["unlabelled", *found])}
    for index, wanted in enumerate(sought):
        yield sorted({other for label in wanted for other in holders[label]} - {index})
