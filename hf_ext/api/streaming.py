"""Hand a call's deltas to a reader, who may leave at any time."""

import asyncio
import atexit
import contextlib
import copy
import functools
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Executor
from weakref import WeakSet

from hf_ext.api.notebook import show_live
from hf_ext.devices import DeviceMode, input_device
from hf_ext.engine.ours import Finished, Sink
from hf_ext.engine.passes.hooks import HookChangesValues
from hf_ext.engine.routes import Router
from hf_ext.options.request import Request
from hf_ext.results import Delta

_Item = Delta | Finished | BaseException | None  # None is the end


class _Stopped(BaseException):
    """Unwinds transformers' loop once the reader has gone."""


class _DeltaSource:
    """On our engine it needs no thread of its own. transformers' loop does, since that cannot be paused."""

    def __init__(self, router: Router, requests: list[Request], mode: DeviceMode | None = None) -> None:
        self._router, self._requests = router, requests
        self._mode = mode or DeviceMode.current(input_device(router.model))
        self._lock, self._is_stopped, self._has_spoken = threading.Lock(), False, False
        self._stops: list[Callable[[], None]] = []
        _sources.add(self)

    def take_mode(self) -> None:
        """Autocast counts whether it was on at the call or is on at the first read."""
        if self._mode.autocast is None:
            self._mode = DeviceMode.current(self._mode.device)

    def start(self, sink: Sink) -> None:
        def relay(item: _Item) -> None:
            if isinstance(item, HookChangesValues) and not self._has_spoken:
                self._start_thread(sink)
            else:
                self._has_spoken = True
                sink(item)

        with self._lock, self._mode.entered():
            if self._is_stopped:
                return
            if (stop := self._router.start(self._requests, relay)) is None:
                self._start_thread(sink)
            else:
                self._stops.insert(0, stop)

    def _start_thread(self, sink: Sink) -> None:
        def listen(delta: Delta | None) -> None:
            if self._is_stopped:
                raise _Stopped
            if delta is not None:
                sink(delta)

        def run() -> None:
            try:
                with self._mode.entered(), contextlib.suppress(_Stopped):
                    for index, completion in self._router.run(self._requests, listen):
                        sink(Finished(index, functools.partial(copy.copy, completion)))
            except BaseException as error:
                sink(error)
            sink(None)

        thread = threading.Thread(target=run, name="hf_ext.stream", daemon=True)
        thread.start()
        self._stops.append(thread.join)

    def stop(self) -> None:
        """And wait until the model is left alone."""
        self._is_stopped = True
        with self._lock:
            while self._stops:
                self._stops.pop(0)()


_sources: WeakSet[_DeltaSource] = WeakSet()


@atexit.register
def _stop_all() -> None:
    """Python aborts if it exits while another thread is inside torch."""
    for source in list(_sources):
        source.stop()


def _event(item: Delta | Finished | BaseException) -> Delta | Finished:
    if isinstance(item, BaseException):
        raise item
    return item


def _deltas(source: _DeltaSource) -> Generator[Delta, None, None]:
    items: queue.SimpleQueue[_Item] = queue.SimpleQueue()
    try:
        source.take_mode()
        source.start(items.put)
        while (item := items.get()) is not None:
            if isinstance(event := _event(item), Delta):
                yield event
    finally:
        source.stop()


class Stream:
    """An iterator of deltas. Leaving a `for` loop over it stops generation, even while a variable holds it."""

    def __init__(self, router: Router, requests: list[Request]) -> None:
        self._deltas = _deltas(_DeltaSource(router, requests))

    def __iter__(self) -> Iterator[Delta]:
        yield from self._deltas  # which passes on the closing of this generator

    def __next__(self) -> Delta:
        return next(self._deltas)

    def close(self) -> None:
        """Stop generating, and wait until that is done."""
        self._deltas.close()

    def _ipython_display_(self) -> None:
        with contextlib.closing(self):
            show_live(self)


def async_deltas(router: Router, requests: list[Request]) -> AsyncIterator[Delta]:
    return _async_deltas(_DeltaSource(router, requests))


async def _async_deltas(source: _DeltaSource) -> AsyncIterator[Delta]:
    async with contextlib.aclosing(_async_events(source, None)) as events:
        async for event in events:
            if isinstance(event, Delta):
                yield event


def async_events(
    router: Router, requests: list[Request], mode: DeviceMode, threads: Executor
) -> AsyncGenerator[Delta | Finished, None]:
    """The deltas, and each output's completion. Starting and stopping take a moment in one of `threads`."""
    return _async_events(_DeltaSource(router, requests, mode), threads)


async def _async_events(source: _DeltaSource, threads: Executor | None) -> AsyncGenerator[Delta | Finished, None]:
    loop, items = asyncio.get_running_loop(), asyncio.Queue[_Item]()

    def put(item: _Item) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(items.put_nowait, item)

    try:
        source.take_mode()
        await loop.run_in_executor(threads, source.start, put)
        while (item := await items.get()) is not None:
            yield _event(item)
    finally:
        await asyncio.shield(loop.run_in_executor(threads, source.stop))  # even if this wait is cancelled too
