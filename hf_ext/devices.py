"""Where a model takes its inputs, how they get there, and how much memory is left."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import psutil
import torch
from accelerate.utils.memory import should_reduce_batch_size
from transformers import PreTrainedModel

_HOST = torch.device("cpu")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Drivers, Triton and the libraries of kernels allocate outside torch, and report a failure in their own words.
_NO_MEMORY = re.compile(r"out[ _]of[ _](\w+[ _])?memory|ALLOC(ATION)?_FAILED|bad_alloc|not enough memory", re.I)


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


def resident_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    """Parameters and buffers, but not the offloaded ones, which come and go while another thread's pass runs."""
    hook = vars(module).get("_hf_hook")
    offloading = [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
    own = [] if offloading else [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]
    children = () if any(each.place_submodules for each in offloading) else module._modules.values()
    return own + [tensor for child in children if child is not None for tensor in resident_weights(child)]


def send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    # Only CUDA is sure to have read the array by the time that a non-blocking copy returns (pytorch#139550).
    return tensor if device == _HOST else tensor.to(device, non_blocking=device.type == "cuda")


class Index:
    """An array that is sent to each device once, however many layers there use it."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values
        self._sent: dict[torch.device, torch.Tensor] = {}

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._sent:
            self._sent[device] = send(self._values, device)
        return self._sent[device]


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


class DeviceMode(NamedTuple):
    """What torch keeps for each thread, and another thread must take over to compute as this one would."""

    device: torch.device
    autocast: torch.dtype | None
    stream: torch.cuda.Stream | None

    @classmethod
    def current(cls, device: torch.device) -> Self:
        on_cuda = device.type == "cuda" and torch.cuda.is_initialized()
        return cls(device, autocast_dtype(device), torch.cuda.current_stream(device) if on_cuda else None)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.autocast is not None:
                stack.enter_context(torch.autocast(self.device.type, self.autocast))
            if self.stream is not None:
                stack.enter_context(torch.cuda.stream(self.stream))
            yield


def free_bytes(device: torch.device) -> int:
    """What torch holds in reserve counts as free. Inside a container, the system reports its host's memory."""
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    limits = [psutil.virtual_memory().available]
    for name in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(name).read_text()) - psutil.Process().memory_info().rss)
    return max(0, min(limits))


def out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or should_reduce_batch_size(error):
        return True
    return isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None
