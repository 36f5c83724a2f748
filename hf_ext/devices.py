"""Where a model takes its inputs."""

from typing import Any

import torch


def input_device(model: Any) -> torch.device:
    """`model.device`, unless accelerate has offloaded the first weights, which makes that say "meta"."""
    hooks = (module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook"))
    if model.device.type != "meta" or (hook := next(hooks, None)) is None:
        return model.device
    device = getattr(hook, "execution_device", None)
    return torch.device("cpu" if device is None else device)  # the hooks move inputs from anywhere
