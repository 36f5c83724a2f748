"""Take steps for the work of all callers: admit tasks, run passes, and deal with failures and with a full pool."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

import torch

from hf_ext.devices import out_of_memory
from hf_ext.engine.decoding import Decoding
from hf_ext.engine.memory.keeper import Keeper
from hf_ext.engine.memory.layout import Layout
from hf_ext.engine.memory.pool import Pool, PoolBroken, PoolFull
from hf_ext.engine.memory.tree import Origin, Tree
from hf_ext.engine.passes.adapters import CannotMix
from hf_ext.engine.passes.batch import Batch
from hf_ext.engine.step import FEW_TOKENS, TextPass, TrainingBegan, branch_of, has_media_next, media_pass
from hf_ext.engine.work import Task, Work

# Prompt tokens in one pass: enough to keep the device busy, and few enough to bound the activations.
_PREFILL_CPU, _PREFILL_ACCELERATOR = 512, 4096
_MASK_THREADS = 32


class Scheduler:
    """One thread at a time may use it."""

    def __init__(self, layout: Layout) -> None:
        self.tree, self.works = Tree(layout), list[Work]()
        self._keepers: WeakSet[Keeper] = WeakSet()
        self._mixes_adapters, self._mask_threads = not layout.expanded, _new_threads()
        self._usual_prefill = _PREFILL_CPU if layout.devices[0].type == "cpu" else _PREFILL_ACCELERATOR
        self._lift_limits()

    def _lift_limits(self) -> None:
        """Forget what a lack of memory has taught."""
        self._most_tasks, self._prefill, self._at_any_cost = math.inf, self._usual_prefill, False

    def add(self, work: Work) -> None:
        self.works.append(work)
        if work.context.keeper is not None:
            self._keepers.add(work.context.keeper)

    def remove(self, work: Work) -> None:
        if work in self.works:
            self.works.remove(work)
            for task in list(work.running):
                self._stop(task, keeps=work.error is None)
            self._clear_up(work)
            if not self.works:
                self._mask_threads.shutdown()
                self._mask_threads = _new_threads()
            if not self.works or work.error is not None:  # it may be the one that took the memory
                self._lift_limits()
            self.shrink()
            work.end()

    def shrink(self) -> None:
        try:
            with torch.inference_mode(False):
                self.tree.pool.shrink()
        except PoolBroken:
            self._start_afresh()

    @torch.inference_mode(False)  # the pool outlives its callers' modes
    @torch.no_grad()
    def step(self) -> None:
        self._admit()
        for task in self._running():
            if task.branch is not None and has_media_next(self.tree, task):
                self._attempt([task], lambda tasks: media_pass(self.tree, tasks[0], self._at_any_cost))
        mixes = self._mixes_adapters
        for tasks in _grouped(self._running(), lambda task: task.adapter is None if mixes else task.adapter):
            self._attempt(tasks, self._text_pass)
        for work in list(self.works):
            if work.error is None:
                with work.own_errors():
                    work.report()
            for task in [task for task in work.running if task.finished]:
                self._stop(task, keeps=True)
                self._most_tasks, self._prefill = self._most_tasks + 1, min(2 * self._prefill, self._usual_prefill)
            if work.is_done:
                self.remove(work)
        self.shrink()

    def _running(self) -> list[Task]:
        return [task for work in self.works if work.error is None for task in work.running if not task.finished]

    def _admit(self) -> None:
        """While memory is short, the call with the fewest tasks under way goes first."""
        asking, count = list(self.works), sum(len(work.running) for work in self.works)
        while asking and count < self._most_tasks:
            work, task = min(asking, key=lambda work: len(work.running)), None
            with work.own_errors():
                task = work.next_task()
            if task is None:
                asking.remove(work)
            else:
                work.running.append(task)
                count += 1
        for task in self._running():
            self._place(task)
        for work in self.works:
            self._clear_up(work)

    def _place(self, task: Task) -> None:
        """Give it a branch that has its tokens, and has not yet computed the one whose logits it needs."""
        tree, old, context = self.tree, task.branch, task.work.context
        if old is not None:
            tree.extend(old, task.tokens)
            lacking = Batch(tree).lacking(old)
            if lacking and lacking[0].computed <= task.first_wanted:
                return
            task.work.left_behind.append(old)
        task.branch = tree.open(Origin(context.version, task.adapter), task.tokens, task.first_wanted, task.media)
        if task.cached_tokens is None:
            task.cached_tokens = task.branch.shared
        if context.keeper is not None and not tree.layout.splits_anywhere and task.branch.tip.start < task.first_wanted:
            tree.split(task.branch.tip, task.first_wanted)  # from where the same prompt, or its next turn, can go on

    def _stop(self, task: Task, keeps: bool) -> None:
        work = task.work
        work.running.remove(task)
        if task.branch is not None:
            if keeps and work.context.keeper is not None:
                work.context.keeper.keep(task.branch)
            work.left_behind.append(task.branch)
            task.branch = None

    def _clear_up(self, work: Work) -> None:
        branches, work.left_behind = work.left_behind, []
        for branch in branches:
            self.tree.release(branch.tip, branch)

    def _text_pass(self, tasks: list[Task]) -> bool:
        rows = {task: task.row for task in tasks if isinstance(task, Decoding)}
        for row in rows.values():
            row.start_mask(self._mask_threads)
        if len(self.works) > 1:  # a slow grammar holds up no other call
            tasks = [task for task in tasks if task not in rows or not rows[task].awaits_slow_mask] or tasks
        for task in tasks:
            self._place(task)  # an earlier pass of this step may have computed its tokens
        return TextPass(self.tree, tasks, self._prefill).run(self._at_any_cost)

    def _attempt(self, tasks: list[Task], run: Callable[[list[Task]], bool]) -> None:
        """If the pass fails, each call's part runs alone, so that only the call at fault gets the error."""
        if not (tasks := [task for task in tasks if task.branch is not None and task.work.error is None]):
            return
        try:
            if run(tasks):
                self._at_any_cost = False
            return
        except TrainingBegan:
            return
        except PoolFull:
            self._at_any_cost = not self._make_room(1)
            return
        except CannotMix:
            self._mixes_adapters = False
            return
        except PoolBroken as broken:
            count, self._most_tasks = len(self._running()), max(1, len(self._running()) // 2)
            if not self._start_afresh() and count == 1:
                tasks[0].work.error = broken.__cause__
            return
        except Exception as error:
            if out_of_memory(error) and (self._make_room(len(self._running()) // 2) or self._read_less()):
                return
            parts = _grouped(tasks, lambda task: task.work)
            if len(parts) == 1:
                tasks[0].work.error = error
                return
        for part in parts:
            self._attempt(part, run)

    def _make_room(self, count: int) -> bool:
        """Forget cached tokens, or else have the newest tasks wait and be recomputed. False if neither is possible."""
        if not sum(map(Keeper.give_up_half, self._keepers)):
            if (running := len(self._running())) <= 1:
                return False
            for _ in range(count):
                self._put_back(max(self.works, key=lambda work: sum(t in work.running for t in self._running())))
            self._most_tasks = running - count
        self.shrink()
        return True

    def _put_back(self, work: Work) -> None:
        task = next(task for task in reversed(work.running) if not task.finished)
        self._stop(task, keeps=False)
        self._clear_up(work)
        work.waiting.appendleft(task)

    def _read_less(self) -> bool:
        self._prefill //= 2
        if self._prefill < FEW_TOKENS:
            self._prefill = FEW_TOKENS
            return False
        return True

    def _start_afresh(self) -> bool:
        """Empty the pool. Return whether a cache had anything in it."""
        had_some = sum(map(Keeper.give_up_half, self._keepers)) > 0
        for keeper in self._keepers:
            keeper.keep_only(None)
        for work in self.works:
            while any(not task.finished for task in work.running):
                self._put_back(work)
            for task in work.running:
                if task.branch is not None:
                    work.left_behind.append(branch_of(task))
                    task.branch = None
            self._clear_up(work)
        self.tree.pool = Pool(self.tree.layout)
        return had_some


def _new_threads() -> ThreadPoolExecutor:
    """It starts none until it is used."""
    return ThreadPoolExecutor(_MASK_THREADS, "hf_ext.masks")


def _grouped(tasks: list[Task], key: Callable[[Task], Hashable]) -> list[list[Task]]:
    groups = defaultdict(list)
    for task in tasks:
        groups[key(task)].append(task)
    return list(groups.values())
