"""Give each token of a pass its own LoRA adapter. PEFT can do that for each row, so the tokens are shown as rows."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_ext.engine.passes.interception import Wrappers


class CannotMix(Exception):
    """An adapted layer gets its tokens in another shape than the pass's, as an expert does."""


def adapted_modules(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Those that take `adapter_names`."""
    return [module for module in model.modules() if _takes_names(module)]


def _takes_names(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("peft.") and hasattr(type(module), "_check_forward_args")


class Adapters:
    """`names` has an adapter for each token, or only None for the model's active one."""

    def __init__(self, model: PreTrainedModel, names: list[str | None], wanted: Sequence[int]) -> None:
        self._only = names[0] if len(set(names)) == 1 else None
        self.wrappers: Wrappers = {}
        if names[0] is not None:
            head = model.get_output_embeddings()
            for module in adapted_modules(model):
                own = [names[index] for index in wanted] if module is head else names
                self.wrappers[module] = functools.partial(self._call, own)

    @contextlib.contextmanager
    def only(self, name: str | None) -> Iterator[None]:
        before, self._only = self._only, name
        yield
        self._only = before

    def _call(
        self, names: list[str | None], call: Callable[..., Any], states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if "adapter_names" in kwargs or not names:
            return call(states, *args, **kwargs)
        if self._only is not None:
            return call(states, *args, adapter_names=[self._only] * len(states), **kwargs)
        if states.shape[:2] != (1, len(names)):
            raise CannotMix
        return call(states.transpose(0, 1), *args, adapter_names=names, **kwargs).transpose(0, 1)
