"""Keep an evaluation from leaving any trace on training."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments


@contextlib.contextmanager
def isolated(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, args: TrainingArguments) -> Iterator[None]:
    """Put back what generation or a user's metric may change, however the block ends."""
    with contextlib.ExitStack() as undo:
        _keep_random_state(undo, model, args)
        for module in model.modules():
            _keep(undo, module, "training")
        for config in (model.config, model.config.get_text_config(), model.generation_config):
            _keep(undo, config, "use_cache", "cache_implementation")
        _keep(undo, tokenizer, "padding_side", "truncation_side", "pad_token", "chat_template", "model_max_length")
        if hasattr(tokenizer, "backend_tokenizer"):
            # Every call of a tokenizer leaves its padding and truncation here, and checkpoints save them.
            backend = tokenizer.backend_tokenizer
            undo.callback(backend.enable_padding if backend.padding else backend.no_padding, **backend.padding or {})
            truncation = backend.truncation
            undo.callback(backend.enable_truncation if truncation else backend.no_truncation, **truncation or {})
        yield


def _keep(undo: contextlib.ExitStack, owner: object, *names: str) -> None:
    def restore(name: str, value: object) -> None:
        if getattr(owner, name) != value:  # setting a token from its text would lose its flags
            setattr(owner, name, value)

    for name in names:
        if hasattr(owner, name):
            undo.callback(restore, name, getattr(owner, name))


def _keep_random_state(undo: contextlib.ExitStack, model: PreTrainedModel, args: TrainingArguments) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    # Only the devices that this process trains on: reading another's state would claim memory there.
    kind = args.device.type
    devices = {args.device, *(parameter.device for parameter in model.parameters())}
    indices = {device.index or 0 for device in devices if device.type == kind}
    indices.update(range(args.n_gpu) if args.n_gpu > 1 else ())
    undo.enter_context(torch.random.fork_rng([] if kind == "cpu" else sorted(indices), device_type=kind))
