"""One forward pass over tokens of many sequences, with an attention function of ours that keeps them apart."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_ext.devices import input_device, is_split, send
from hf_ext.engine.architectures import attention_windows
from hf_ext.engine.interception import intercept_attention
from hf_ext.engine.linear import fastest_products


class CountedAttention(Protocol):
    calls: int  # by the model's own layers, in this pass

    @property
    def __call__(self) -> Callable[..., tuple[torch.Tensor, torch.Tensor | None]]: ...


class PackedModel:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._device, self._is_split = model, input_device(model), is_split(model)
        self.windows = attention_windows(model)
        # A mixture of experts that was set up for training would compute its balancing loss from the mask.
        routes = getattr(model.config.get_text_config(), "output_router_logits", False)
        self._switches = {"output_router_logits": False} if routes else {}
        # transformers passes a mask with four dimensions through, and builds none of its own.
        self._no_mask = torch.zeros(1, 1, 1, 1, device=self._device)

    def logits(
        self, ids: np.ndarray, positions: np.ndarray, wanted: list[int], attention: CountedAttention
    ) -> torch.Tensor:
        """The logits after the tokens with the `wanted` indices."""
        input_ids, position_ids = send(np.stack([ids, positions]), self._device)[:, None]
        # accelerate moves every tensor among the arguments to the first device. It leaves a list alone.
        kept = wanted if self._is_split else send(np.array(wanted, np.int64), self._device)
        with intercept_attention(attention), fastest_products(self._model, len(ids)):
            logits = self._model(
                input_ids=input_ids,
                position_ids=position_ids,
                attention_mask=self._no_mask,
                use_cache=False,
                logits_to_keep=kept,
                return_dict=True,
                **self._switches,
            ).logits
        if attention.calls != len(self.windows):
            raise RuntimeError(
                "This model's attention has been replaced by code that hf_ext cannot pack. Pass fast=False."
            )
        return logits[0]
