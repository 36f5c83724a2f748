"""Put a document's values together, and judge the record."""

import json
import math
from dataclasses import replace
from typing import Any

from hf_ext.extraction.fields import Division, Field
from hf_ext.extraction.merging import merge, support
from hf_ext.extraction.results import Extraction
from hf_ext.extraction.values import Leaf, Tree, comparable, data_of, leaves_of
from hf_ext.extraction.writing import Written
from hf_ext.grammar.schema import CompiledSchema
from hf_ext.grammar.schema.shapes import Array, Number, Object, Shape, String
from hf_ext.grammar.schema.spans import Path, pointer_of
from hf_ext.sources import Source

_SURE = 0.5  # a found value replaces an overruled one from here on


def build_record(
    schema: CompiledSchema, division: Division, document: str, found: dict[Field, Tree | None], written: list[Written]
) -> Extraction:
    """`found` has the fields that were searched for, and `written` each window's answer for the rest."""
    answered = [window for window in written if window.tree is not None]
    if failed := next((w for w in written if w.tree is None and (not answered or not w.lacks_quotes)), None):
        return Extraction(error=failed.error, overruled=list(map(pointer_of, failed.overruled)), _document=document)
    tree = merge([window.tree for window in answered if window.tree is not None]) if answered else {}
    # A list that one window overruled lacks something. A single value counts only if it is the one that was kept.
    overruled = dict.fromkeys(
        _nearest(tree, path) for window in answered for path in window.overruled if _stands(tree, window, path)
    )
    source = Source(document)
    for field, value in found.items():
        is_overruled = any(path[: len(field.path)] == field.path for path in overruled)
        if not field.shape.quote and not _is_better(value, _at(tree, field.path), is_overruled, source):
            continue
        if value is None:
            kind = "number" if isinstance(field.shape, Number) else "text"
            return Extraction(error=f"The document has no {kind} that fits {_named(field.path)}.", _document=document)
        tree = _with(tree, field.path, value if field.shape.quote else _without_spans(value))
        overruled = dict.fromkeys(path for path in overruled if path[: len(field.path)] != field.path)
        overruled |= dict.fromkeys(_out_of_bounds(field, value))
    return _judged(schema, division, document, _in_order(tree, division), list(overruled))


def _stands(merged: Tree, window: Written, path: Path) -> bool:
    if window.tree is None or any(isinstance(step, int) for step in path):
        return True
    return _at(window.tree, path) is _at(merged, path) or isinstance(_at(merged, path), list)


def _nearest(tree: Tree, path: Path) -> Path:
    return next(path[:n] for n in range(len(path), -1, -1) if _at(tree, path[:n]) is not None)


def _is_better(found: Tree | None, written: Tree | None, is_overruled: bool, source: Source) -> bool:
    """For a field that is no quote. If the model only copied from the text, the search is the better judge."""
    if found is None or written is None:
        return found is not None
    is_present = not (isinstance(found, Leaf) and found.is_absent)
    if is_overruled:
        return is_present and support(found) >= _SURE
    stated = [leaf.value for _, leaf in leaves_of(written) if not leaf.is_absent]
    if all(map(source.mentions, stated)):
        return comparable(data_of(found)) == comparable(data_of(written)) or all(
            len(str(v).split()) <= 12 for v in stated
        )
    return support(found) > max(_SURE, support(written))


def _out_of_bounds(field: Field, value: Tree) -> list[Path]:
    leaves = [(path, leaf) for path, leaf in leaves_of(value, field.path) if not leaf.is_absent]
    paths = [path for path, leaf in leaves if not field.shape.accepts(leaf.value)]
    fits = field.array is None or not leaves or field.array.least <= len(leaves) <= field.array.most
    return paths if fits else [field.path, *paths]


def _judged(schema: CompiledSchema, division: Division, document: str, tree: Tree, overruled: list[Path]) -> Extraction:
    tree = _with_exact_quotes(tree, document)
    data, leaves = data_of(tree), {pointer_of(path): leaf for path, leaf in leaves_of(tree)}
    pointers = list(map(pointer_of, overruled))
    record = Extraction(
        quotes={pointer: (leaf.span.start, leaf.span.end) for pointer, leaf in leaves.items() if leaf.span},
        confidence={pointer: leaf.confidence for pointer, leaf in leaves.items()} | dict.fromkeys(pointers, 0.0),
        overruled=pointers,
        _document=document,
    )
    if overruled:
        return replace(record, error=" ".join(_why_overruled(division, tree, path) for path in overruled[:5]))
    try:
        parsed = schema.parse(json.dumps(data))
    except ValueError as problem:
        return replace(record, error=f"The record does not fit the schema: {problem}")
    return replace(record, parsed=parsed, valid=True)


def _why_overruled(division: Division, tree: Tree, path: Path) -> str:
    part, shapes = _at(tree, path), division.shapes_at(path)
    bounds = ", ".join(dict.fromkeys(bound for shape in shapes for bound in _bounds(shape)))
    if not bounds:
        return f"The model kept repeating itself at {_named(path)}, so that value is not complete."
    is_seen = isinstance(part, Leaf) and not part.is_absent and not any(shape.accepts(part.value) for shape in shapes)
    value = f", {data_of(part)!r:.80}," if part is not None and is_seen else ""
    return f"The value at {_named(path)}{value} is overruled: the schema asks for {bounds}."


def _bounds(shape: Shape) -> list[str]:
    bounds = []
    if isinstance(shape, Number):
        (low, excluded), (high, included) = shape.low, shape.high
        bounds += ["an integer"] * shape.integer + [f"a multipleOf {float(shape.step or 0):g}"] * bool(shape.step_where)
        bounds += [f"{'an exclusiveMinimum' if excluded else 'a minimum'} of {low}"] * (low > -math.inf)
        bounds += [f"{'a maximum' if included else 'an exclusiveMaximum'} of {high}"] * (high < math.inf)
    elif isinstance(shape, String | Array):
        what = "Length" if isinstance(shape, String) else "Items"
        bounds += [f"a min{what} of {shape.least}"] * (shape.least > bool(getattr(shape, "quote", "")))
        bounds += [f"a max{what} of {shape.most}"] * (shape.most < math.inf)
        bounds += ["uniqueItems"] * bool(getattr(shape, "unique", ()))
    return bounds


def _named(path: Path) -> str:
    return pointer_of(path) or "the top of the answer"


def _at(tree: Tree | None, path: Path) -> Tree | None:
    for step in path:
        members: dict[Any, Tree] = (
            tree if isinstance(tree, dict) else dict(enumerate(tree)) if isinstance(tree, list | tuple) else {}
        )
        tree = members.get(step)
    return tree


def _with(tree: Tree, path: Path, value: Tree) -> Tree:
    if not path:
        return value
    members, key = tree if isinstance(tree, dict) else {}, str(path[0])
    return members | {key: _with(members.get(key, {}), path[1:], value)}


def _without_spans(tree: Tree) -> Tree:
    return replace(tree, span=None) if isinstance(tree, Leaf) else list(map(_without_spans, tree))  # type: ignore[arg-type]


def _with_exact_quotes(tree: Tree, document: str) -> Tree:
    """The model may have written a space for a line break."""
    if isinstance(tree, Leaf):
        return replace(tree, value=document[slice(*tree.span)]) if tree.span and isinstance(tree.value, str) else tree
    if isinstance(tree, dict):
        return {key: _with_exact_quotes(inner, document) for key, inner in tree.items()}
    return [_with_exact_quotes(inner, document) for inner in tree]


def _in_order(tree: Tree, division: Division, path: Path = ()) -> Tree:
    """With the keys in the schema's order."""
    if not isinstance(tree, dict):
        return tree
    declared = [key for shape in division.shapes_at(path) if isinstance(shape, Object) for key, _ in shape.named]
    return {
        key: _in_order(tree[key], division, (*path, key)) for key in dict.fromkeys([*declared, *tree]) if key in tree
    }
