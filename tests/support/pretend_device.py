"""A pretend accelerator. Values stay on the CPU, and a tag on each tensor follows CUDA's and MPS's rules.

It refuses mixed devices, `.numpy()` on a device and float64 on MPS, and counts operations and waits. It cannot see
races, and runs the PyTorch kernels in place of Triton's.
"""

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
READS = {
    "item",
    "tolist",
    "nonzero",
    "unique",
    "masked_select",
    "equal",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
VIEWS = {
    "__get__",
    "__len__",
    "size",
    "dim",
    "stride",
    "numel",
    "view",
    "unsqueeze",
    "transpose",
    "expand",
    "unflatten",
}


def device_of(tensor):
    return vars(tensor).get("pretend_device", CPU)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def tag(value, device):
    for tensor in tensors_in(value):
        assert device.type != "mps" or tensor.dtype != torch.float64, "float64 on MPS"
        tensor.pretend_device = device
    return value


class PretendDevices(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = self.waits = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else ""
        if attribute == "device":
            return device_of(args[0])
        if attribute in ("is_cpu", "is_cuda", "is_mps"):
            return device_of(args[0]).type == attribute.removeprefix("is_")
        if func is torch.device or name in ("_parse_to", "__set__"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "type_as"):
            return self.move(*args, **kwargs | ({"device": CPU} if name == "cpu" else {}))
        device = self.common_device(name, args, kwargs)
        if kwargs.get("device") is not None:
            device, kwargs["device"] = torch.device(kwargs["device"]), CPU
        if device == CPU:
            return func(*args, **kwargs)
        assert name not in ("numpy", "__array__"), f".numpy() on {device}"
        self.waits += name in READS or name in ("tensor", "as_tensor", "new_tensor")
        self.operations += name not in VIEWS and name not in READS
        return tag(func(*args, **kwargs), device)

    def move(self, tensor, *args, device=None, dtype=None, non_blocking=False, copy=False):
        for argument in args:
            if isinstance(argument, torch.Tensor):
                device, dtype = device_of(argument), argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            else:
                device = argument
        source = device_of(tensor)
        target = source if device is None else torch.device(device)
        if source != target:
            assert not (non_blocking and target.type == "mps"), "MPS may read the source after it is freed"
            self.operations += 1
            self.waits += CPU in (source, target) and not non_blocking
        return tag(tensor.to(dtype or tensor.dtype, copy=copy or source != target), target)

    def common_device(self, name, args, kwargs):
        tensors = tensors_in((args, kwargs))
        if name == "copy_":
            self.waits += device_of(args[0]) != device_of(args[1])
            return device_of(args[0])
        if name in ("__getitem__", "__setitem__") and device_of(args[0]) != CPU:
            # An index may stay on the host, at the cost of a wait. So does a boolean one, whose size is unknown.
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            on_host = [part for part in tensors_in(parts) if device_of(part) == CPU]
            flags = name == "__getitem__" and any(part.dtype == torch.bool for part in tensors_in(parts))
            self.waits += bool(on_host) or flags or any(isinstance(part, list) for part in parts)
            tensors = [tensor for tensor in tensors if not any(tensor is part for part in on_host)]
        devices = {device_of(tensor) for tensor in tensors if tensor.dim() or device_of(tensor) != CPU}
        assert len(devices) <= 1, f"{name} got tensors on {devices}"
        return next(iter(devices), CPU)


class _Aligned(AlignDevicesHook):
    """accelerate's own hook, for weights that are already in place."""

    def init_hook(self, module):
        return module


def place(model, first, last):
    """Put a two-layer Llama on one device, or split it over two as `device_map` does."""
    first, last = torch.device(first), torch.device(last)
    tag([*model.parameters(), *model.buffers()], first)
    if first != last:
        add_hook_to_module(model, _Aligned(first, io_same_device=True))
        for module in (model.model.layers[1], model.model.norm, model.lm_head):
            tag(list(module.parameters()), last)
            add_hook_to_module(module, _Aligned(last))
    return model
