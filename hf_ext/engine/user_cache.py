"""Keep a `cache=` of the user's from answering another text than the prompt.

A cache holds no token ids. So those that we fill carry a record of theirs, which copies keep too.
Any other is compared with the values that one layer computes for the prompt.
"""

import contextlib
import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from hf_ext.engine.model import base_model, cache_name

_ATTRIBUTE = "_hf_ext_record"
_TOLERANCE = 0.4  # of a value's length: above what quantising does, and far below what another token does


@dataclass
class Record:
    """`ids` has a row's tokens in the cache, with -1 for padding. Unless `complete`, unknown ones follow them."""

    model: int  # its id
    ids: torch.Tensor
    complete: bool = False

    def add(self, output: torch.Tensor) -> None:
        self.ids, self.complete = torch.cat([self.ids, output.cpu()], dim=1), True


def prepare(cache: Cache, model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, copies: int) -> Record:
    """Drop whatever the cache holds beyond what it shares with these prompts, and begin its new record."""
    prompts = ids.masked_fill(mask == 0, -1).repeat_interleave(copies, 0).cpu()
    old: Record | None = getattr(cache, _ATTRIBUTE, None)
    if old is not None and (held := int(cache.get_seq_length())):
        if old.model != id(model) or len(old.ids) != len(prompts) or model.config.is_encoder_decoder:
            raise ValueError("This cache was filled by another model, or for another batch. Pass a new one.")
        size = min(held, old.ids.shape[1], prompts.shape[1])
        same = int((old.ids[:, :size] == prompts[:, :size]).all(0).cumprod(0).sum())
        # Tokens past a complete record are the user's own. The prompt's last token is fed again, for its logits.
        keep = min(held if same == size and old.complete else same, prompts.shape[1] - 1)
        if keep < held and any(type(layer) is not DynamicLayer for layer in cache.layers):
            raise ValueError(
                f"This cache holds other tokens than the prompt from token {keep} on, and cannot be cut back. Chat "
                "templates may rewrite earlier turns. Pass a new cache, or prefix_cache=PrefixCache() in its place."
            )
        if keep < held:
            cache.crop(keep - held)
    known = 0 if old is None else old.ids.shape[1]
    if (held := int(cache.get_seq_length())) > known and not model.config.is_encoder_decoder:
        _check_values(cache, model, *(rows.repeat_interleave(copies, 0)[:, :held] for rows in (ids, mask)))
    setattr(cache, _ATTRIBUTE, record := Record(id(model), prompts))
    return record


class _Reached(Exception):
    pass


@torch.no_grad()
def _check_values(cache: Cache, model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor) -> None:
    """The model runs only up to the first layer that keeps all tokens, or else up to the first that keeps any."""
    attending = [n for n, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None]
    if not attending:
        raise ValueError("A recurrent state does not show which tokens it holds. Pass prefix_cache=PrefixCache().")
    number, found = min(attending, key=lambda n: cache.is_sliding[n]), list[torch.Tensor]()

    class Stopping(DynamicCache):
        def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
            if layer == number:
                found.extend((keys, values))
                raise _Reached
            return super().update(keys, values, layer, *args, **kwargs)

    base = base_model(model)
    inputs = {cache_name(base): Stopping(config=base.config.get_text_config(decoder=True)), "use_cache": True}
    if "position_ids" in inspect.signature(base.forward).parameters:
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    with contextlib.suppress(_Reached):
        base(input_ids=ids, attention_mask=mask, **inputs)
    held, (keys, values) = int(cache.get_seq_length()), found
    fits = held == ids.shape[1] and len(cache.layers[number].keys) in (0, len(ids))
    if fits:  # every kind of layer returns what it holds when it is given one more token
        stored = copy.deepcopy(cache.layers[number]).update(keys[:, :, :1], values[:, :, :1])[1]
        size = min(held, stored.shape[2] - 1)
        errors = (stored[:, :, :size] - values[:, :, -size:]).float().norm(dim=(1, 3))
        wrong = errors > _TOLERANCE * values[:, :, -size:].float().norm(dim=(1, 3))
        fits = not (wrong & mask[:, -size:].to(wrong.device).bool()).any()
    if not fits:
        raise ValueError(
            "This cache holds other tokens than the prompt. Pass a new one, or prefix_cache=PrefixCache() in its "
            "place. For a cache that you have edited on purpose, use model.generate() with our plug-ins."
        )
