"""Run a recurrent layer (Mamba, gated delta, short convolution) on each feed's tokens, from that feed's state.

The layer's own code runs, on a cache of transformers' that holds just those states. Feeds of one length share a call.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map
from transformers import Cache

from hf_ext.engine.memory.tree import State
from hf_ext.engine.passes.adapters import Adapters
from hf_ext.engine.passes.batch import Batch, Feed
from hf_ext.engine.passes.keys import as_selection, select


class Recurrence:
    """`empty` is a cache of the model's that has never been used. `stand_in` is what the model gets for a cache."""

    def __init__(self, batch: Batch, empty: Cache, stand_in: object, adapters: Adapters) -> None:
        self._batch, self._empty, self._stand_in, self._adapters = batch, empty, stand_in, adapters
        waves: dict[Feed, int] = {}  # a feed waits for its parent's
        calls: dict[tuple[int, int, bool, str], list[Feed]] = defaultdict(list)
        for run, feed in batch.feeds.items():
            parent = batch.feeds.get(run.parent) if run.parent is not None else None
            waves[feed], feed.state = 0 if parent is None else waves[parent] + 1, {}
            calls[waves[feed], feed.size, feed.begin > 0, run.origin.adapter or ""].append(feed)
        self._calls = [calls[key] for key in sorted(calls)]
        tokens = [np.add.outer([batch.offsets[f] for f in feeds], np.arange(feeds[0].size)) for feeds in self._calls]
        self._tokens = [as_selection(each.ravel()) for each in tokens]
        self._order = as_selection(np.argsort(np.concatenate([each.ravel() for each in tokens])))

    def wrapper(self, module: Any) -> Callable[..., Any]:
        return functools.partial(self._run, module.layer_idx)

    def _run(self, layer: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        results, output = [], None
        for feeds, tokens in zip(self._calls, self._tokens, strict=True):
            cache = copy.copy(self._empty)
            cache.layers = list(cache.layers)
            if feeds[0].begin:
                cache.layers[layer] = _stacked([self._state_before(feed)[layer] for feed in feeds])
            else:
                cache.layers[layer] = copy.deepcopy(cache.layers[layer])
            rows = select(hidden[0], tokens).unflatten(0, (len(feeds), -1))
            steps = []
            for part in rows.split(1, 1) if self._batch.tree.layout.is_stepwise and feeds[0].begin else [rows]:
                swaps = {id(hidden): part, id(self._stand_in): cache}
                own = {name: None if name == "attention_mask" else swaps.get(id(v), v) for name, v in kwargs.items()}
                with self._adapters.only(feeds[0].run.origin.adapter):
                    output = call(*(swaps.get(id(value), value) for value in args), **own)
                steps.append(output[0] if isinstance(output, tuple) else output)
            results.append(torch.cat(steps, 1).flatten(0, 1))
            for row, feed in enumerate(feeds):
                assert feed.state is not None
                feed.state[layer] = cache.layers[layer] if len(feeds) == 1 else _row_of(cache.layers[layer], row)
        result = select(torch.cat(results), self._order)[None]
        return (result, *output[1:]) if isinstance(output, tuple) else result

    def _state_before(self, feed: Feed) -> State:
        run = feed.run
        assert run.parent is not None
        state = run.state if feed.begin > run.start else self._batch.feeds.get(run.parent, run.parent).state
        assert state is not None
        return state


def _mapped(change: Callable[..., torch.Tensor], layers: list[Any]) -> Any:
    """A copy of the first cache layer, in which each tensor with rows is `change` of all the layers' own."""

    def leaf(first: Any, *others: Any) -> Any:
        if not isinstance(first, torch.Tensor):
            return first
        return change(first, *others) if first.dim() else first.clone()

    layer = copy.copy(layers[0])
    vars(layer).update(tree_map(leaf, *map(vars, layers)))
    return layer


def _stacked(layers: list[Any]) -> Any:
    return _mapped(lambda *tensors: torch.cat(tensors), layers)


def _row_of(layer: Any, row: int) -> Any:
    """A view would keep the other rows alive."""
    return _mapped(lambda tensor: tensor[row : row + 1].clone(), [layer])


def copy_of(layer: Any) -> Any:
    return _stacked([layer])


def bytes_of(state: State) -> int:
    sizes: list[int] = []
    for layer in state.values():
        tree_map(lambda leaf: sizes.append(leaf.nbytes if isinstance(leaf, torch.Tensor) else 0), vars(layer))
    return sum(sizes)
