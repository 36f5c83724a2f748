"""One model's engine, which all overlapping calls share. Whoever waits for a result takes the next step, for everybody.

Readers of streams do not wait in here, so while there are any, one thread waits for them all. No thread and no memory
outlives the last caller, unless a `PrefixCache` holds the engine.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from hf_ext.devices import DeviceMode
from hf_ext.engine import interrupts
from hf_ext.engine.memory.layout import Layout
from hf_ext.engine.passes.hooks import seconds_in_hook
from hf_ext.engine.scheduler import Scheduler
from hf_ext.engine.work import Work

_PATIENCE = 3.0  # seconds for a user's hook, after which it may well be waiting for the call that waits for it


class Engine:
    def __init__(self, layout: Layout, mode: DeviceMode) -> None:
        self.scheduler, self._mode = Scheduler(layout), mode
        self._changed = threading.Condition()
        self._driver: int | None = None  # the thread that may use the scheduler
        self._chores: deque[Callable[[], object]] = deque()  # for the driver, between two steps
        self._unattended: set[Work] = set()
        self._thread: threading.Thread | None = None  # the latest that drove for those
        self._is_thread_needed = False

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.works or self._chores)

    def run(self, work: Work) -> Generator[Any, None, None]:
        """Yield the work's events. Closing the generator ends the work."""
        add = functools.partial(self.scheduler.add, work)

        def is_stuck() -> bool:
            blocked = self._driver == threading.get_ident() or seconds_in_hook(self._driver) > _PATIENCE
            return blocked and add in list(self._chores)

        try:
            self._chores.append(add)
            while not work.ended.is_set() or work.events:
                if work.events:
                    yield work.events.popleft()
                elif not self._drive(lambda: bool(work.events) or work.ended.is_set(), is_stuck) and self._undo(add):
                    work.context.keeper = None  # a hook on the model has made this call, which must run apart
                    yield from Engine(self.scheduler.tree.layout, self._mode).run(work)
        finally:
            self.do(functools.partial(self.scheduler.remove, work))
        if work.error is not None:
            raise work.error

    def start(self, work: Work) -> None:
        """Run work that nobody waits for. It needs a sink."""
        with self._changed:
            self._chores.append(functools.partial(self.scheduler.add, work))
            self._unattended.add(work)
            if not self._is_thread_needed:
                self._is_thread_needed = True
                self._thread = threading.Thread(target=self._attend, name="hf_ext.stream", daemon=True)
                self._thread.start()

    def stop(self, work: Work) -> None:
        """End work that was started. Wait for that, and for the thread if nothing else needs it."""
        self.do(functools.partial(self.scheduler.remove, work))
        if self._driver == threading.get_ident():
            return
        work.ended.wait()
        with self._changed:
            thread = self._thread if self._all_ended() else None
            self._changed.notify_all()
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def do(self, chore: Callable[[], object]) -> None:
        """Use the scheduler now if it is free, or else after the current step."""
        with interrupts.held_back():
            with self._changed:
                self._chores.append(chore)
                if self._driver is not None:
                    return
                self._driver = threading.get_ident()
            self._hand_over()

    def _undo(self, chore: Callable[[], object]) -> bool:
        with contextlib.suppress(ValueError):
            self._chores.remove(chore)
            return True
        return False

    def _all_ended(self) -> bool:
        with self._changed:
            self._unattended = {work for work in self._unattended if not work.ended.is_set()}
            self._is_thread_needed = bool(self._unattended)
            return not self._is_thread_needed

    def _attend(self) -> None:
        own = threading.current_thread()
        with self._mode.entered():
            while self._thread is own and not self._all_ended():
                try:
                    self._drive(lambda: self._thread is not own or self._all_ended(), lambda: False)
                except BaseException as error:  # which has no caller to go to
                    for work in list(self._unattended):
                        work.error = error
                        self.do(functools.partial(self.scheduler.remove, work))

    def _drive(self, until: Callable[[], bool], gives_up: Callable[[], bool]) -> bool:
        """Take steps, or wait while another thread does. False if it gave up waiting."""
        is_driving = False
        try:
            with self._changed:
                while self._driver is not None and not until():
                    if gives_up():
                        return False
                    self._changed.wait(_PATIENCE / 6)
                if self._driver is None:
                    is_driving, self._driver = True, threading.get_ident()
            while is_driving and not until():
                with interrupts.held_back():
                    self._do_chores()
                    self.scheduler.step()
                with self._changed:
                    self._changed.notify_all()
            return True
        finally:
            if is_driving:
                with interrupts.held_back():
                    self._hand_over()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def _hand_over(self) -> None:
        try:
            while True:
                self._do_chores()
                with self._changed:
                    if not self._chores:
                        self._driver = None
                        return
        finally:
            with self._changed:
                if self._driver == threading.get_ident():
                    self._driver = None
                self._changed.notify_all()
