"""Keep the keys and values of prefixes from one call to the next."""

import functools
import sys
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

from hf_ext.checks import check_count
from hf_ext.engine.engine import Engine
from hf_ext.engine.memory.keeper import Keeper

_lock = threading.RLock()


class _Held(NamedTuple):
    engine: Engine
    version: Hashable
    keeper: Keeper


class PrefixCache:
    """Lets later calls skip the tokens that earlier ones computed, such as a system prompt or a chat's history.

    Pass one to `generate()`, `stream()` or `score()` as `prefix_cache=`. It changes no result: it matches tokens
    exactly, and empties itself when the model, its weights or its adapters change. Threads may share it.

    Args:
        max_tokens: The most tokens to keep, on the model's devices. The least recently used go first. It never takes
            more than a quarter of the free memory, and gives way to requests that need the room.

    Example:
        >>> from hf_ext import PrefixCache, generate
        >>> cache, chat = PrefixCache(), []
        >>> for question in ("Is the sea salty?", "And a river?"):
        ...     chat.append({"role": "user", "content": question})
        ...     [reply] = generate(model, tokenizer, chat, grammar=bool, prefix_cache=cache)
        ...     chat.append(reply.message)
        >>> 0 < reply.cached_tokens < reply.prompt_tokens
        True
    """

    _held: _Held | None = None

    def __init__(self, max_tokens: int | None = None) -> None:
        if max_tokens is not None:
            check_count("max_tokens", max_tokens, 1)
        self._max_tokens = max_tokens

    def clear(self) -> None:
        """Forget everything, and free its memory."""
        with _lock:
            held, self._held = self._held, None
        if held is not None:
            release(held.engine, held.keeper)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by when this module's names are gone
            self.clear()

    def __reduce__(self) -> tuple[type, tuple[int | None]]:
        """A copy is empty."""
        return type(self), (self._max_tokens,)

    def __repr__(self) -> str:
        return f"PrefixCache(max_tokens={self._max_tokens})"


def keeper_for(cache: PrefixCache, engine: Engine, version: Hashable) -> Keeper:
    """What the cache holds for the model as it is now."""
    with _lock:
        old = cache._held
        if old is not None and (old.engine, old.version) == (engine, version) and not old.keeper.is_closed:
            return old.keeper
        cache._held = new = _Held(engine, version, Keeper(engine.scheduler.tree, cache._max_tokens))
    if old is not None:
        release(old.engine, old.keeper)
    return new.keeper


def release(engine: Engine, keeper: Keeper) -> None:
    keeper.is_closed = True
    engine.do(functools.partial(keeper.keep_only, None))
    engine.do(engine.scheduler.shrink)
