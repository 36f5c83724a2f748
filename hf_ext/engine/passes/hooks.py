"""Notice the user's forward hooks that change values, since one that goes by position would be wrong in a packed pass.

Most hooks only look, and need no care. So each pass watches them, and stops at the first change by one that has not
been through the model's trial.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._pytree import tree_leaves

from hf_ext.engine.passes.interception import Wrappers

_LIBRARIES = ("accelerate.", "hf_ext.engine.", "peft.", "torch.", "transformers.")

_changing: WeakKeyDictionary[torch.nn.Module, set[int]] = WeakKeyDictionary()  # the ids of each module's such hooks
_met: WeakKeyDictionary[torch.nn.Module, set[int]] = WeakKeyDictionary()
_entered: dict[int, float] = {}  # for each thread that is inside a user's hook, since when


class HookChangesValues(RuntimeError):
    def __init__(self) -> None:
        super().__init__("A forward hook began to change values during this call. Call again, or pass fast=False.")


def _is_users(hook: object) -> bool:
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_LIBRARIES)


def users_hooks(module: torch.nn.Module) -> list[int]:
    """Their ids, which torch never uses again."""
    if not module._forward_hooks and not module._forward_pre_hooks:
        return []
    hooks = module._forward_pre_hooks.copy() | module._forward_hooks.copy()
    return [number for number, hook in hooks.items() if _is_users(hook)]


def has_global_hooks() -> bool:
    return any(map(_is_users, [*_global_forward_hooks.values(), *_global_forward_pre_hooks.values()]))


def changing_hooks(modules: list[torch.nn.Module]) -> frozenset[int]:
    """The hooks of those modules on which one is known to change values."""
    found = ((module, hooks) for module in modules if (hooks := users_hooks(module)))
    return frozenset(hook for module, hooks in found if _changing.get(module, set()) & set(hooks) for hook in hooks)


def meet_new_hooks(modules: list[torch.nn.Module]) -> bool:
    """Whether any of these modules has a hook that was not there the last time."""
    found = {module: set(hooks) for module in modules if (hooks := users_hooks(module))}
    is_new = any(not hooks <= _met.get(module, set()) for module, hooks in found.items())
    _met.update(found)
    return is_new


def bypass(modules: list[torch.nn.Module]) -> Wrappers:
    """Wrappers that skip the user's hooks."""
    skipped = (module for module in modules if users_hooks(module))
    return {module: lambda _, *args, run=module.forward, **kwargs: run(*args, **kwargs) for module in skipped}


def seconds_in_hook(thread: int | None) -> float:
    now = time.monotonic()
    return now - _entered.get(thread or 0, now)


@contextlib.contextmanager
def watching(modules: list[torch.nn.Module], tried: frozenset[int]) -> Iterator[None]:
    """Raise `HookChangesValues` in this thread if a hook does that and is not among the `tried`."""
    with contextlib.ExitStack() as stack:
        stack.callback(_entered.pop, threading.get_ident(), None)
        for module in modules:
            if hooks := users_hooks(module):
                watch = _Watch(hooks, tried.issuperset(hooks))
                stack.enter_context(module.register_forward_pre_hook(watch.before, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_pre_hook(watch.after, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(watch.before, prepend=True))
                stack.enter_context(module.register_forward_hook(watch.after))
        yield


class _Watch:
    """Two hooks that stand around the user's."""

    def __init__(self, hooks: list[int], may_change: bool) -> None:
        self._hooks, self._may_change, self._thread = hooks, may_change, threading.get_ident()
        self._seen: list[tuple[torch.Tensor, int]] = []

    def before(self, _: torch.nn.Module, *values: Any) -> None:
        if threading.get_ident() == self._thread:
            self._seen, _entered[self._thread] = _tensors(values), time.monotonic()

    def after(self, module: torch.nn.Module, *values: Any) -> None:
        if threading.get_ident() == self._thread:
            _entered.pop(self._thread, None)
            seen, self._seen = self._seen, []
            if not self._may_change and [(id(t), n) for t, n in seen] != [(id(t), n) for t, n in _tensors(values)]:
                _changing.setdefault(module, set()).update(self._hooks)
                raise HookChangesValues


def _tensors(values: Any) -> list[tuple[torch.Tensor, int]]:
    """Each with the count of its changes in place."""
    return [(t, 0 if t.is_inference() else t._version) for t in tree_leaves(values) if isinstance(t, torch.Tensor)]
