"""What a call gives the scheduler to do."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_ext.engine.memory.keeper import Keeper
from hf_ext.engine.memory.tree import Branch, MediaSpan
from hf_ext.engine.passes.forward import PackedModel


@dataclass
class Context:
    """How one call sees the model, and what it may share with others."""

    packed: PackedModel
    modules: list[torch.nn.Module]
    tried_hooks: frozenset[int]
    version: Hashable  # calls with equal versions share prefixes
    keeper: Keeper | None


class Task:
    """One sequence. It has a branch while it runs, and none while it waits."""

    work: "Work"

    def __init__(self, prompt_key: Hashable, adapter: str | None = None, media: MediaSpan | None = None) -> None:
        self.prompt_key, self.adapter, self.media = prompt_key, adapter, media
        self.branch: Branch | None = None
        self.cached_tokens: int | None = None  # those that the tree had when it first started

    @property
    def tokens(self) -> np.ndarray:
        raise NotImplementedError

    @property
    def first_wanted(self) -> int:
        """The first position whose logits it still needs."""
        raise NotImplementedError

    @property
    def finished(self) -> bool:
        raise NotImplementedError


class Work:
    """Runs up to `capacity` prompts at once. Each of `prompts` makes one prompt's tasks, when their turn comes.

    After each step, `observe` gets the tasks under way, those that have just finished included. It runs in whichever
    thread took the step, and what it returns goes to `events`, or else to the `sink`.
    """

    def __init__(
        self,
        context: Context,
        capacity: int,
        prompts: Iterable[Callable[[], list[Any]]],
        observe: Callable[[list[Any]], Iterable[Any]],
    ) -> None:
        self.context, self.capacity, self._prompts, self._observe = context, capacity, deque(prompts), observe
        self.waiting: deque[Task] = deque()
        self.running: list[Task] = []
        self.left_behind: list[Branch] = []  # of finished tasks, until the next have had the chance to share them
        self.events: deque[Any] = deque()
        self.sink: Callable[[Any], object] = self.events.append
        self.on_end: list[Callable[[], object]] = []
        self.error: BaseException | None = None
        self.ended = threading.Event()
        for _ in range(min(capacity, len(self._prompts))):  # in the caller's thread, since a grammar may be slow
            self._prepare()

    def _prepare(self) -> None:
        for task in self._prompts.popleft()():
            task.work = self
            self.waiting.append(task)

    def next_task(self) -> Task | None:
        """The one that may start now, if any."""
        under_way = {task.prompt_key for task in self.running}
        if not self.waiting and self._prompts and len(under_way) < self.capacity:
            self._prepare()
        fits = self.waiting and (self.waiting[0].prompt_key in under_way or len(under_way) < self.capacity)
        return self.waiting.popleft() if fits else None

    @property
    def is_done(self) -> bool:
        return self.error is not None or not (self.running or self.waiting or self._prompts)

    def report(self) -> None:
        for event in self._observe(self.running):
            self.sink(event)

    @contextlib.contextmanager
    def own_errors(self) -> Iterator[None]:
        """What its own tasks raise ends this work, and no other."""
        try:
            yield
        except BaseException as error:
            self.error = self.error or error

    def end(self) -> None:
        self.waiting.clear()
        self._prompts.clear()
        while self.on_end:
            with self.own_errors():
                self.on_end.pop()()
        self.ended.set()
