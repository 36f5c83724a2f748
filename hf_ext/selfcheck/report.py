"""Run the checks that this machine allows, and describe the machine."""

import functools
import platform
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.engine.passes.flash import takes_flash
from hf_ext.selfcheck import kernels, models

_PACKAGES = ("hf-ext", "torch", "transformers", "accelerate", "llguidance", "numba", "triton", "peft")

Check = Callable[[], str | None]  # which returns what is wrong


class ReportLine(NamedTuple):
    text: str
    has_failed: bool = False


def _devices() -> list[torch.device]:
    found = [torch.device("cpu")]
    for kind in ("cuda", "xpu", "mps"):
        if (module := torch.get_device_module(kind)).is_available():
            found += [torch.device(kind, index) for index in range(module.device_count())]
    return found


def describe_machine() -> Iterator[ReportLine]:
    yield ReportLine(f"Python {platform.python_version()} on {platform.platform()}")
    yield ReportLine(", ".join(f"{name} {_installed(name)}" for name in _PACKAGES))
    for device in _devices():
        if device.type == "cpu":
            yield ReportLine(f"cpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
        else:
            yield ReportLine(f"{device}: {getattr(torch.get_device_module(device), 'get_device_name', str)(device)}")


def _installed(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "absent"


def check_machine() -> Iterator[ReportLine]:
    """Of several accelerators, the first gets every check, and the second shares a model with it."""
    host, *others = _devices()
    for device in [host, *others[:1]]:
        own = {"noise kernel": kernels.noise, "mask kernel": kernels.masks, "sampling kernel": kernels.sampling}
        states = torch.empty(1, 1, 64, dtype=torch.bfloat16, device=device)
        own |= {"flash attention": kernels.flash_attention} if takes_flash(states, states) else {}
        for name, check in own.items():
            yield _outcome(f"{device}: {name}", functools.partial(check, device))
        for dtype in (torch.float32, torch.bfloat16):
            for family in models.FAMILIES:
                name = f"{device}: {family} in {str(dtype).removeprefix('torch.')}"
                yield _outcome(name, functools.partial(models.on_one_device, family, device, dtype))
    if others:
        pair = [*others, host][:2]
        yield _outcome(f"one model on {pair[0]} and {pair[1]}", functools.partial(models.on_two_devices, *pair))


def check_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Iterator[ReportLine]:
    places = ", ".join(sorted({str(parameter.device) for parameter in model.parameters()}))
    yield ReportLine(f"model: {model.config.model_type} in {str(model.dtype).removeprefix('torch.')}, on {places}")
    if (reason := models.loop_reason(model, tokenizer)) is not None:
        yield ReportLine(f"route: transformers' loop, since {reason}")
    else:
        yield ReportLine("route: hf_ext's engine")
        yield _outcome("tokens against transformers' loop", functools.partial(models.disagreement, model, tokenizer))
    for count in (1, 8):
        ours, plain = models.speeds(model, tokenizer, count)
        yield ReportLine(
            f"speed on free text, batch {count}: {ours:.1f} tokens a second, "
            f"against {plain:.1f} in model.generate ({ours / plain:.2f}x)"
        )


def _outcome(name: str, check: Check) -> ReportLine:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hf_ext's Triton kernel")  # which would pass by falling back
        try:
            problem = check()
        except Exception as error:
            problem = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return ReportLine(f"ok      {name}" if problem is None else f"FAILED  {name}: {problem}", problem is not None)
