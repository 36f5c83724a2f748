"""Small facts about a model, and its mode while it generates."""

import contextlib
import inspect
import threading
from collections import Counter
from collections.abc import Iterator

import torch
from transformers import GenerationMixin, PreTrainedModel

CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # they differ between releases of transformers


def base_model(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside PEFT's or `torch.compile`'s wrappers."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def cache_name(model: PreTrainedModel) -> str:
    """The keyword under which it takes its cache."""
    functions = type(model).forward, GenerationMixin.prepare_inputs_for_generation
    return next(name for f in functions for name in CACHE_NAMES if name in inspect.signature(f).parameters)


def logits_width(model: PreTrainedModel) -> int:
    return getattr(model.get_output_embeddings(), "out_features", None) or model.config.get_text_config().vocab_size


_lock = threading.Lock()
_users: Counter[torch.nn.Module] = Counter()  # for each module taken out of training mode, the calls that rely on it


@contextlib.contextmanager
def evaluating(model: torch.nn.Module | list[torch.nn.Module]) -> Iterator[None]:
    """Switch dropout off, in a model or its listed modules. It comes back when the last of overlapping calls ends."""
    mine: list[torch.nn.Module] = []
    try:
        with _lock:
            for module in model if isinstance(model, list) else model.modules():
                if module.training or module in _users:
                    mine.append(module)
                    _users[module] += 1
                    vars(module)["training"] = False
        yield
    finally:
        with _lock:
            for module in mine:
                _users[module] -= 1
                if _users[module] <= 0:
                    del _users[module]
                    module.training = True
