"""Change how one thread's forward pass attends, or calls some modules, without changing the model for other threads.

Layers ask `ALL_ATTENTION_FUNCTIONS.get_interface` for their function at every pass. Renaming the implementation in the
model's config would be seen by other threads, whose masks and flash kernels go by that name. So while a pass runs, that
one method is shadowed, and it answers every other caller exactly as before. A module's `_call_impl` is shadowed alike.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import modeling_utils

AttentionFunction = Callable[..., tuple[torch.Tensor, torch.Tensor | None]]
Wrapper = Callable[..., Any]  # takes the module's usual call, and then that call's arguments
Wrappers = dict[torch.nn.Module, Wrapper]


class _Interception(NamedTuple):
    attention: AttentionFunction | None
    layers: tuple[Wrappers, ...]


_lock = threading.Lock()
_by_thread: dict[int, list[_Interception]] = {}
_shadowed: Counter[torch.nn.Module] = Counter()


@contextlib.contextmanager
def intercept(attention: AttentionFunction | None, *layers: Wrappers) -> Iterator[None]:
    """Call `attention(usual, eager, module, query, ...)`, where the first two are the layer's own functions.

    Each of `layers` wraps the calls of some modules, around the wrappers of the one before.
    """
    registry, thread = modeling_utils.ALL_ATTENTION_FUNCTIONS, threading.get_ident()
    modules = {module for wrappers in layers for module in wrappers}
    with _lock:
        _by_thread.setdefault(thread, []).append(_Interception(attention, layers))
        registry.get_interface = _get_interface
        for module in modules:
            _shadowed[module] += 1
            vars(module)["_call_impl"] = functools.partial(_call, module)
    try:
        yield
    finally:
        with _lock:
            _by_thread[thread].pop()
            if not _by_thread[thread]:
                del _by_thread[thread]
            if not _by_thread:
                del registry.get_interface
            for module in modules:
                _shadowed[module] -= 1
                if not _shadowed[module]:
                    del _shadowed[module], vars(module)["_call_impl"]


def _current() -> _Interception:
    return _by_thread.get(threading.get_ident(), [_Interception(None, ())])[-1]


def _get_interface(attn_implementation: str, default: AttentionFunction) -> AttentionFunction:
    registry = modeling_utils.ALL_ATTENTION_FUNCTIONS
    usual, replacement = type(registry).get_interface(registry, attn_implementation, default), _current().attention
    return usual if replacement is None else functools.partial(replacement, usual, default)


def _call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(type(module)._call_impl, module)
    for wrappers in _current().layers:
        if module in wrappers:
            call = functools.partial(wrappers[module], call)
    return call(*args, **kwargs)
