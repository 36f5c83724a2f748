"""Join what the model wrote for each window of a document."""

import itertools
import statistics

from hf_ext.extraction.values import Leaf, Tree, Variant, comparable, data_of, leaves_of


def merge(trees: list[Tree]) -> Tree:
    """Lists are joined, and a single value is the best supported. It is absent only if no window has it."""
    if len(trees) == 1:
        return trees[0]
    present = [tree for tree in trees if not (isinstance(tree, Leaf) and (tree.is_absent or tree.value is False))]
    if not present:
        return min(trees, key=lambda tree: (data_of(tree) is None, support(tree)))
    if lists := [tree for tree in present if isinstance(tree, list)]:
        return _joined(lists)
    if objects := [tree for tree in present if isinstance(tree, dict) and not isinstance(tree, Variant)]:
        keys = dict.fromkeys(key for other in objects for key in other)
        return {key: merge([other[key] for other in objects if key in other]) for key in keys}
    return max(present, key=support)


def support(tree: Tree) -> float:
    return statistics.fmean(leaf.confidence for _, leaf in leaves_of(tree))


def _joined(lists: list[list[Tree]]) -> list[Tree]:
    """Windows overlap, so an item that the one before also has is dropped, unless their quotes stand apart."""
    joined = list(lists[0])
    for earlier, items in itertools.pairwise(lists):
        joined += (item for item in items if not any(_is_same(item, other) for other in earlier))
    return joined


def _is_same(first: Tree, second: Tree) -> bool:
    if comparable(data_of(first)) != comparable(data_of(second)):
        return False
    spans = [(a.span, b.span) for (_, a), (_, b) in zip(leaves_of(first), leaves_of(second), strict=False)]
    quoted = [(a, b) for a, b in spans if a and b]
    return not quoted or any(a.overlaps(b) for a, b in quoted)
