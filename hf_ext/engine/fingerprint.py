"""Tell whether a model still computes what it did."""

import hashlib
from collections import defaultdict

import torch
from transformers import PreTrainedModel

from hf_ext.devices import input_device, resident_weights
from hf_ext.engine.passes.hooks import users_hooks

_SCALARS = (bool, int, float, str)
_IGNORED = frozenset(vars(torch.nn.Module()))  # the training flag, and torch's tables of parameters and hooks
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


def settings_digest(model: PreTrainedModel) -> bytes:
    """Everything but the weights' values. Adapters are switched, scaled and merged through modules' attributes."""
    device = input_device(model).type
    found: list[object] = [id(model), torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)]
    found.append(model.config.get_text_config().to_dict())
    for module in model.modules():
        found += [id(module), id(vars(module).get("forward"))]
        # Hooks that steer a model sit on its blocks. Those on single layers and on the whole mostly observe.
        if module._modules and not isinstance(module, PreTrainedModel):
            found += [*users_hooks(module)]
        found += [
            (name, value) for name, value in vars(module).copy().items() if name not in _IGNORED and _is_plain(value)
        ]
    parameters = (tensor for tensor in resident_weights(model) if isinstance(tensor, torch.nn.Parameter))
    found += [(t.device, t.dtype, t.is_inference() or t._version) for t in parameters]
    return hashlib.sha256(repr(found).encode()).digest()


def weights_digest(model: PreTrainedModel) -> bytes:
    """A checksum of every weight, since fused optimisers and writes through `.data` leave no other trace."""
    sums = defaultdict(list)
    for tensor in dict.fromkeys(resident_weights(model)):
        # Quantisers' tensor subclasses keep their values in inner tensors.
        inner = getattr(tensor, "__tensor_flatten__", None)
        for part in [getattr(tensor, name) for name in inner()[0]] if inner else [tensor]:
            if isinstance(part, torch.Tensor) and not part.is_meta and part.numel():
                rows = part.data.reshape(len(part) if part.dim() > 1 else 1, -1).contiguous().view(torch.uint8)
                size = next(size for size in _INTEGERS if rows.shape[1] % size == rows.storage_offset() % size == 0)
                # A running sum of the rows' sums depends on their order.
                sums[part.device].append(rows.view(_INTEGERS[size]).sum(1).cumsum(0).sum())
    return hashlib.sha256(repr([torch.stack(found).tolist() for found in sums.values()]).encode()).digest()


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(isinstance(item, _SCALARS) for item in items)
    return isinstance(value, _SCALARS)
