"""Run requests on our own scheduler."""

import inspect
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from transformers.generation import BaseStreamer

from hf_ext.devices import input_device
from hf_ext.engine.base import Engine, Listener, Results, by_prompt, report
from hf_ext.engine.model import base_model, evaluating, logits_width
from hf_ext.engine.packed import PackedRunner
from hf_ext.engine.padded import PaddedRunner
from hf_ext.engine.prefix_cache import PrefixCache, prefixes_for
from hf_ext.engine.processors import Recognised
from hf_ext.engine.row import Row, Rules
from hf_ext.engine.scheduler import Scheduler
from hf_ext.grammar.state import EosMasks, eos_masks_for
from hf_ext.options.request import Request
from hf_ext.options.settings import Settings
from hf_ext.sequence.sequence import begin
from hf_ext.sequence.transcript import Transcript

Steps = Generator[list[Row], None, None]  # the rows under way after each step

_BLOCK = 16  # tokens; a shorter common prefix is not worth reordering for


@dataclass
class RowEngine(Engine):
    """An engine that does the work of a call's processors itself, on `Row`s."""

    recognised: dict[Settings, Recognised]

    def run(self, requests: list[Request], listen: Listener | None = None) -> Results:
        transcripts: dict[int, Transcript] = {}
        with evaluating(self.model), closing(self.steps(requests, transcripts, in_order=listen is not None)) as steps:
            for rows in steps:
                report([transcripts[row.index] for row in rows], listen)
                yield from ((row.index, transcripts.pop(row.index).completion()) for row in rows if row.finished)

    def steps(self, requests: list[Request], transcripts: dict[int, Transcript], in_order: bool) -> Steps:
        """Add each request's transcript as it starts. A finished row is yielded once."""
        raise NotImplementedError

    def eos_masks(self, request: Request) -> EosMasks:
        settings, vocabulary = request.options.settings, request.options.controls.vocabulary
        return eos_masks_for(vocabulary, logits_width(self.model), settings.eos_ids, settings.known_eos_ids)

    def row(self, request: Request, transcripts: dict[int, Transcript]) -> Row:
        settings, ids = request.options.settings, request.prompt.ids
        found = self.recognised[settings]
        sequence, transcripts[request.index] = begin(request)
        plugins = [
            driver.begin(request.position, ids, settings.eos_ids, request.limit, request.minimum)
            for driver in found.drivers
        ]
        rules = Rules(
            sampling=found.sampling,
            noise=request.noise_rule(len(ids)),
            label=request.seed.label,
            eos_ids={*settings.eos_ids, *found.eos_ids},
            ends=self.eos_masks(request),
            limit=request.limit if found.max_length is None else min(request.limit, found.max_length - len(ids)),
            max_time=settings["max_time"],
            deadline=found.deadline,
            variety=request.variety,
            logprobs=request.options.logprobs,
        )
        return Row(request.index, request.prompt_key, ids, [sequence, *plugins], rules)


@dataclass
class PackedEngine(RowEngine):
    prefix_cache: PrefixCache | None

    def steps(self, requests: list[Request], transcripts: dict[int, Transcript], in_order: bool) -> Steps:
        model = base_model(self.model)
        runner = PackedRunner(model, None if self.prefix_cache is None else prefixes_for(self.prefix_cache, model))
        prompts = by_prompt(requests) if in_order else _quickest_order(by_prompt(requests))
        waiting = ([self.row(request, transcripts) for request in samples] for samples in prompts)
        yield from Scheduler(runner, self.batch_size, input_device(model)).steps(waiting)


class PaddedEngine(RowEngine):
    def steps(self, requests: list[Request], transcripts: dict[int, Transcript], in_order: bool) -> Steps:
        for batch in self.batches(requests):
            prompts = [[self.row(request, transcripts) for request in samples] for samples in by_prompt(batch)]
            rows, (ids, mask) = [row for samples in prompts for row in samples], self.pad(batch)
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            takes_positions = "position_ids" in inspect.signature(base_model(self.model).forward).parameters
            runner = PaddedRunner(
                base_model(self.model), rows, ids, None if mask.all() else mask, positions if takes_positions else None
            )
            steps, settings = Scheduler(runner, len(rows), ids.device).steps(iter(prompts)), batch[0].options.settings
            if (streamer := settings["streamer"]) is not None:
                streamer.put(ids.cpu())
                steps = show_columns(streamer, steps, rows, settings.pad_id)
            yield from steps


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


def show_columns(
    streamer: BaseStreamer, steps: Iterator[list[Row]], rows: list[Row], pad_id: int
) -> Iterator[list[Row]]:
    """Pass the steps on, and show a transformers streamer one token of each row at a time, as it expects."""
    shown = 0
    for step in steps:
        outputs = [row.tokens[row.start :] for row in rows]
        settled = min((row.length - row.start for row in rows if not row.finished), default=max(map(len, outputs)))
        for column in range(shown, settled):
            streamer.put(torch.from_numpy(np.array([out[column] if column < len(out) else pad_id for out in outputs])))
        shown = settled
        yield step
    streamer.end()
