"""Choose the dtype of a new job."""

import torch

from hf_ext.devices import free_bytes
from hf_ext.jobs.loading import Checkpoint

_HEADROOM = 2  # for the keys and values, the activations, and the checkpoint while it is converted


def default_dtype(checkpoint: Checkpoint, on_cpu: bool, copies: int = 1) -> str:
    """float32 where half precision would be emulated, if there is room for `copies` of it. Else the model's own."""
    config = checkpoint.config
    if not on_cpu or has_bfloat16() or getattr(config, "quantization_config", None):
        return "auto"
    needed = 4 * checkpoint.count_parameters() * copies * _HEADROOM
    return "float32" if needed <= free_bytes(torch.device("cpu")) else "auto"


def has_bfloat16() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # older releases of torch tell only of x86
        return torch.cpu._is_avx512_bf16_supported()
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
