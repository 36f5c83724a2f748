"""The route through our engine."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from transformers import PreTrainedModel

from hf_ext.engine.base import Completions, Listener, by_prompt
from hf_ext.engine.decoding import Decoding, StarvedPicks
from hf_ext.engine.model import evaluating
from hf_ext.engine.passes.media import media_span
from hf_ext.engine.request_rows import begin_row
from hf_ext.engine.session import Session
from hf_ext.engine.work import Work
from hf_ext.options.request import Request
from hf_ext.results import Completion, Delta
from hf_ext.sequence.transcript import Transcript

_BLOCK = 16  # tokens; a shorter common prefix is not worth reordering for


class Finished(NamedTuple):
    """`completion` validates the answer, which the caller's thread should do and not the engine's."""

    request: int  # its index
    completion: Callable[[], Completion]


# Gets each event, and last None or an error. It is called in the engine's turn, so it must be quick.
Sink = Callable[[Delta | Finished | BaseException | None], object]


class OurRoute:
    def __init__(self, model: PreTrainedModel, session: Session, batch_size: int, in_order: bool) -> None:
        self._model, self._session, self._batch_size, self._in_order = model, session, batch_size, in_order
        self._drafter, self._starved_picks = session.new_drafter(), StarvedPicks()
        self._transcripts: dict[int, Transcript] = {}

    def run(self, requests: list[Request], listen: Listener | None) -> Completions:
        with evaluating(self._model), self._session.checked():
            work = self._work(requests, wants_deltas=listen is not None)
            with contextlib.closing(self._session.engine.run(work)) as events:
                for event in events:
                    if isinstance(event, Finished):
                        yield event.request, event.completion()
                    elif listen is not None:
                        listen(event)

    def start(self, requests: list[Request], sink: Sink) -> Callable[[], None]:
        """Run with nobody waiting. Return the function that stops it."""
        work, engine, stack = self._work(requests, wants_deltas=True), self._session.engine, contextlib.ExitStack()
        stack.enter_context(evaluating(self._model))
        stack.enter_context(self._session.checked())
        work.sink = sink
        work.on_end += [lambda: sink(work.error), stack.close]
        engine.start(work)
        return functools.partial(engine.stop, work)

    def _work(self, requests: list[Request], wants_deltas: bool) -> Work:
        """A reader of deltas gets the prompts in order."""
        prompts = by_prompt(requests) if wants_deltas or self._in_order else _quickest_order(by_prompt(requests))
        makers = [functools.partial(self._tasks, samples) for samples in prompts]
        return Work(self._session.context, self._batch_size, makers, functools.partial(self._observe, wants_deltas))

    def _tasks(self, samples: list[Request]) -> list[Decoding]:
        first, tasks = samples[0], []
        media = None if first.prompt.media is None else media_span(self._session.context.packed, first.prompt)
        for request in samples:
            row, self._transcripts[request.index] = begin_row(self._model, request)
            adapter = request.options.settings.adapter
            tasks.append(
                Decoding(row, request.prompt_key, self._drafter, self._starved_picks, adapter=adapter, media=media)
            )
        return tasks

    def _observe(self, wants_deltas: bool, tasks: list[Decoding]) -> Iterator[Delta | Finished]:
        for task in tasks:
            transcript = self._transcripts[task.row.index]
            if wants_deltas and (delta := transcript.take_delta()) is not None:
                yield delta
            if task.finished:
                transcript.cached_tokens = min(task.cached_tokens or 0, task.row.start)
                yield Finished(task.row.index, self._transcripts.pop(task.row.index).completion)


def _quickest_order(prompts: list[list[Request]]) -> list[list[Request]]:
    """Start the highest limits first, and bring together prompts that begin alike. Otherwise keep the order."""
    blocks: dict[tuple[int, ...], int] = {}  # numbers each prefix of whole blocks, in order of first appearance

    def key(samples: list[Request]) -> tuple[int, list[int]]:
        request, path = samples[0], [-1]
        for end in range(_BLOCK, len(request.prompt.ids) + 1, _BLOCK):
            path.append(blocks.setdefault((path[-1], *request.prompt.ids[end - _BLOCK : end]), len(blocks)))
        first = blocks.setdefault((-2, request.index), len(blocks))
        return -request.limit if request.options.settings.limit_given else 0, [*path, first]

    return sorted(prompts, key=key)
