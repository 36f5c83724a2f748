"""Where a model takes its inputs, and how they get there."""

import numpy as np
import torch
from transformers import PreTrainedModel

_HOST = torch.device("cpu")


def input_device(model: PreTrainedModel) -> torch.device:
    """`model.device`, unless accelerate has offloaded the first weights, which makes that say "meta"."""
    hooks = (module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook"))
    if model.device.type != "meta" or (hook := next(hooks, None)) is None:
        return model.device
    device = getattr(hook, "execution_device", None)
    return torch.device("cpu" if device is None else device)  # the hooks move inputs from anywhere


def is_split(model: PreTrainedModel) -> bool:
    """Whether its weights lie on several devices, or are offloaded."""
    devices = {parameter.device for parameter in model.parameters()}
    return len(devices) > 1 or devices.pop().type == "meta"


def send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    # Only CUDA is sure to have read the array by the time that a non-blocking copy returns (pytorch#139550).
    return tensor if device == _HOST else tensor.to(device, non_blocking=device.type == "cuda")
