"""Have the model write, under a grammar, the values that cannot simply be found in the text."""

import itertools
import json
import math
import statistics
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from hf_ext.api.arguments import Arguments
from hf_ext.extraction.fields import Division
from hf_ext.extraction.prompt import Prompter
from hf_ext.extraction.values import Leaf, Tree, Variant, leaves_of
from hf_ext.grammar.grammar import Grammar, needs_source, quoting
from hf_ext.grammar.schema.keywords import kind_of
from hf_ext.grammar.schema.shapes import Array, Claims, Object
from hf_ext.grammar.schema.spans import Path, pointer_of
from hf_ext.results import Completion
from hf_ext.sequence.nesting import leaves
from hf_ext.sources import Stretch
from hf_ext.tokens import Vocabulary

# A small model seldom writes null. So a value that may be absent is, if the model found its tokens this unlikely.
_ABSENT = 0.25
_LEFT_OUT = Leaf(None, 0.5, omitted=True)  # the model never wrote this key, so it gave no evidence either way


class Written(NamedTuple):
    """One window's answer, or why it has none."""

    tree: Tree | None
    overruled: list[Path]
    error: str = ""
    lacks_quotes: bool = False  # which another window may have


class Writer:
    def __init__(
        self, arguments: Arguments, grammar: Grammar, division: Division, prompter: Prompter, vocabulary: Vocabulary
    ) -> None:
        self._arguments, self._grammar, self._division = arguments, grammar, division
        self.prompter, self._vocabulary = prompter, vocabulary

    def write(self, windows: list[tuple[str, int]]) -> list[Written]:
        """Each window is a text, and its offset in its document."""
        prompts, results = {}, {}
        for number, (text, _) in enumerate(windows):
            try:
                grammar = quoting(self._grammar, text) if needs_source(self._grammar) else self._grammar
            except ValueError as error:
                results[number] = Written(None, [], str(error), lacks_quotes=True)
            else:
                prompts[number] = {"input_ids": self.prompter.encode(text).ids, "grammar": grammar}
        requests, numbers = self._arguments.requests(list(prompts.values())) if prompts else [], list(prompts)
        if requests:
            with closing(self._arguments.router(requests).run(requests)) as completions:
                for index, completion in completions:
                    results[numbers[index]] = self._read(completion, windows[numbers[index]][1])
        return [results[number] for number in range(len(windows))]

    def _read(self, completion: Completion, offset: int) -> Written:
        paths = [leaf.path[:n] for leaf in leaves(completion.content.encode()) for n in range(len(leaf.path) + 1)]
        overruled = [path for path in dict.fromkeys(paths) if pointer_of(path) in completion.overruled]
        if not completion.valid:
            return Written(None, overruled, completion.error)
        likelihoods, found = dict(self._likelihoods(completion)), {}
        for path, likelihood in likelihoods.items():
            span = (completion.quotes or {}).get(pointer_of(path))
            confidence = 0.0 if path in overruled else likelihood
            found[path] = Leaf(None, confidence, span and Stretch(span[0] + offset, span[1] + offset))
        tree = self._tree(json.loads(completion.content), self._division.root, (), found, overruled)
        return Written(tree, overruled)

    def _likelihoods(self, completion: Completion) -> Iterator[tuple[Path, float]]:
        """The geometric mean of the model's own probabilities of each value's tokens, whatever the grammar allowed."""
        assert completion.logprobs is not None
        pieces, content = [self._vocabulary[token] for token in completion.token_ids], completion.content.encode()
        starts, first = [0, *itertools.accumulate(map(len, pieces))], max(0, b"".join(pieces).rfind(content))
        for path, start, end in leaves(content):
            inner = (start + 1, end - 2) if content[start] == ord('"') and end - start > 2 else (start, end - 1)
            low, high = (bisect_right(starts, first + offset) - 1 for offset in inner)
            yield path, math.exp(statistics.fmean(completion.logprobs[low : high + 1] or [0.0]))

    def _tree(self, value: Any, claims: Claims, path: Path, found: dict[Path, Leaf], overruled: list[Path]) -> Tree:
        shapes = self._division.shapes(claims, kind_of(value))
        shape = next((shape for shape in shapes if len(shapes) == 1 or shape.accepts(value)), None)

        def is_unlikely(tree: Tree, at: Path) -> bool:
            stated = [leaf.confidence for _, leaf in leaves_of(tree) if not leaf.is_absent]
            is_overruled = any(other[: len(at)] == at[: len(other)] for other in overruled)
            return bool(stated) and not is_overruled and statistics.fmean(stated) < _ABSENT

        def absent(tree: Tree, value: Any = None, omitted: bool = False) -> Leaf:
            return Leaf(value, 1 - max(leaf.confidence for _, leaf in leaves_of(tree)), omitted=omitted)

        tree: Tree
        if isinstance(shape, Object) and (value or shape.named):
            tree = {key: self._tree(value[key], shape.member(key), (*path, key), found, overruled) for key in value}
            for key in tree.keys() - set(shape.required):
                tree[key] = absent(tree[key], omitted=True) if is_unlikely(tree[key], (*path, key)) else tree[key]
            tree = dict.fromkeys(dict(shape.named), _LEFT_OUT) | tree
            tree = Variant(tree) if len(shapes) > 1 or (path and self._division.is_nullable(claims)) else tree
        elif isinstance(shape, Array) and value:
            items = [self._tree(item, shape.item(n), (*path, n), found, overruled) for n, item in enumerate(value)]
            likely = [item for n, item in enumerate(items) if not is_unlikely(item, (*path, n))]
            tree = tuple(items) if shape.prefix else items if len(likely) < shape.least else likely or absent(items, [])
        else:
            leaf = found.get(path, Leaf(None, 0.0))
            tree = Leaf(value, leaf.confidence, leaf.span)
        return absent(tree) if self._division.is_nullable(claims) and is_unlikely(tree, path) else tree
