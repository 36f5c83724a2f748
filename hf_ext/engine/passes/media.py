"""Compute a prompt's images and sounds into the pool.

Their run takes a pass of its own, on a cache of transformers' that is filled from the pool. So the model's own code
places the embeddings, and makes their masks and positions. The text before and after them is packed like any other.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from hf_ext.devices import autocast_dtype
from hf_ext.engine import interrupts
from hf_ext.engine.memory.tree import MediaSpan, Run
from hf_ext.engine.passes.adapters import Adapters
from hf_ext.engine.passes.batch import Batch
from hf_ext.engine.passes.forward import PackedModel
from hf_ext.engine.passes.interception import intercept
from hf_ext.engine.passes.recurrent import copy_of
from hf_ext.prompts import Prompt
from hf_ext.prompts.media import media_inputs

_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def media_range(model: PreTrainedModel, prompt: Prompt) -> range:
    """From the first placeholder to the last. It is empty if the model names none."""
    placeholders = [token for name in _PLACEHOLDERS if (token := getattr(model.config, name, None)) is not None]
    places = np.flatnonzero(np.isin(prompt.ids, placeholders))
    return range(places[0], places[-1] + 1) if len(places) else range(0)


def prompt_inputs(packed: PackedModel, prompt: Prompt) -> dict[str, Any]:
    """What `model.generate` would give the model for this prompt alone."""
    assert prompt.media is not None
    model, ids = packed.model, torch.tensor([prompt.ids], device=packed.device)
    inputs = media_inputs([prompt.media], ids, torch.ones_like(ids), "left", model.dtype)
    inputs["attention_mask"] = torch.ones_like(ids)
    if packed.takes_positions:
        inputs["position_ids"] = model._prepare_position_ids_for_generation(ids, inputs)
    return inputs | {"input_ids": ids}


def media_span(packed: PackedModel, prompt: Prompt) -> MediaSpan:
    inputs, span = prompt_inputs(packed, prompt), media_range(packed.model, prompt)
    last = len(prompt.ids) - 1
    shift = int(inputs["position_ids"].flatten()[-1]) - last if "position_ids" in inputs else 0
    digest = hashlib.blake2b(repr(prompt.ids[span.start : span.stop]).encode(), digest_size=8)
    for name, value in inputs.items():
        if name in ("input_ids", "attention_mask", "position_ids") or name.endswith("type_ids"):
            inputs[name] = value[..., : span.stop]
            continue
        for leaf in tree_leaves(value):
            is_tensor = isinstance(leaf, torch.Tensor)
            digest.update(repr((name, leaf.shape if is_tensor else leaf)).encode())
            digest.update(
                leaf.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data
                if is_tensor
                else b""
            )
    return MediaSpan(span.start, span.stop, -1 - (int.from_bytes(digest.digest()) >> 1), shift, inputs)


def compute_media(packed: PackedModel, batch: Batch) -> None:
    """The batch feeds one run of media, and has reserved its room."""
    [(run, feed)], layout, lanes = batch.feeds.items(), batch.tree.layout, batch.tree.pool.lanes
    assert run.media is not None and run.parent is not None
    model, cache = packed.model, packed.new_cache()
    recurrent = [model.get_submodule(name).layer_idx for name in layout.recurrent]
    for layer, state in (run.parent.state or {}).items():
        cache.layers[layer] = copy_of(state)
    for layer in layout.reaches if run.start else ():
        cache.update(*_before(batch, run, layer), layer)
    usual_update = cache.update

    def update(keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        reach, dtype = layout.reaches[layer], autocast_dtype(keys.device)
        base, new = run.extents[reach].base, [s[0].transpose(0, 1).to(dtype or s.dtype) for s in (keys, values)]
        lanes[reach].store(layer, slice(base + run.start, base + run.end), new)
        return usual_update(keys, values, layer, *args, **kwargs)

    cache.update = update
    try:
        inputs = dict(run.media.inputs) | {packed.cache_name: cache, "use_cache": True}
        inputs = model.prepare_inputs_for_generation(
            inputs.pop("input_ids"), next_sequence_length=feed.size, is_first_iteration=True, **inputs
        )
        with intercept(None, packed.outer, Adapters(model, [run.origin.adapter], [0]).wrappers), interrupts.allowed():
            model(**inputs | packed.keeping(1))
    finally:
        del cache.update  # which refers to the cache, and so would keep its tensors until the next collection
    feed.state = {layer: _without_keys(cache.layers[layer], packed, layer) for layer in recurrent} or None


def _before(batch: Batch, run: Run, layer: int) -> list[torch.Tensor]:
    """The layer's keys and values for all tokens before the run. Those that its window has passed are zero."""
    reach = batch.tree.layout.reaches[layer]
    found = []
    for stored in batch.tree.pool.lanes[reach].tensors[layer]:
        states = stored.new_zeros(run.start, *stored.shape[1:])
        for earlier in run.path()[:-1]:
            if (extent := earlier.extents[reach]).first < min(extent.stop, earlier.end):
                states[extent.first : earlier.end] = stored[extent.base + extent.first : extent.base + earlier.end]
        found.append(states.transpose(0, 1)[None])
    return found


def _without_keys(state: Any, packed: PackedModel, layer: int) -> Any:
    """A layer that both attends and recurs has its keys in the pool."""
    empty = vars(packed.empty_cache.layers[layer])
    vars(state).update({name: empty[name] for name in ("keys", "values", "is_initialized") if name in empty})
    return state
