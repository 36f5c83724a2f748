"""What every engine offers, and the padded batches that some of them run."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from transformers import PreTrainedModel

from hf_ext.devices import input_device
from hf_ext.options.request import Request
from hf_ext.results import Completion, Delta
from hf_ext.sequence.transcript import Transcript

# Hears of each delta, and gets None after a step that made none. It may raise, to stop generation.
Listener = Callable[[Delta | None], None]
Results = Generator[tuple[int, Completion], None, None]  # with each request's index, as they finish


@dataclass
class Engine:
    model: PreTrainedModel
    batch_size: int

    def run(self, requests: list[Request], listen: Listener | None = None) -> Results:
        raise NotImplementedError

    def can_share(self, first: Request, other: Request) -> bool:
        """Whether two requests' options allow them in one padded batch."""
        return True

    def batches(self, requests: list[Request]) -> list[list[Request]]:
        """Group whole prompts into padded batches, each of which `run` would run as one.

        A batch ends with the context of its longest prompt, which must not cut others short. A limit that the caller
        did not set may give way by a tenth, or a small context would allow no batches at all.
        """
        batches: list[list[Request]] = []
        unfilled: list[list[Request]] = []
        for samples in by_prompt(requests):
            batch = next((b for b in unfilled if self.can_share(b[0], samples[0]) and _fits(b + samples)), None)
            if batch is None:
                batches.append(batch := [])
                unfilled = [*unfilled[-self.batch_size :], batch]
            batch += samples
            if len(by_prompt(batch)) == self.batch_size:
                unfilled.remove(batch)
        rooms = zip(batches, map(_room, batches), strict=True)
        return [[replace(request, limit=min(request.limit, room)) for request in batch] for batch, room in rooms]

    def pad(self, requests: list[Request]) -> tuple[torch.Tensor, torch.Tensor]:
        """The prompts' ids and attention mask. Encoders are trained with padding on the right."""
        settings, device = requests[0].options.settings, input_device(self.model)
        rows = [torch.tensor(request.prompt.ids) for request in requests]
        side = "right" if settings.encoder_decoder else "left"
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, settings.pad_id, side)
        mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), True, 0, side)
        return ids.to(device), mask.to(device)


def by_prompt(requests: list[Request]) -> list[list[Request]]:
    return [list(samples) for _, samples in groupby(requests, lambda request: request.prompt_key)]


def report(transcripts: list[Transcript], listen: Listener | None) -> None:
    if listen is not None:
        for transcript in transcripts:
            listen(transcript.take_delta())


def _room(batch: list[Request]) -> int:
    settings = batch[0].options.settings
    return settings.context - settings.start(max(len(request.prompt.ids) for request in batch))


def _fits(batch: list[Request]) -> bool:
    room = _room(batch)
    return all(room >= request.limit * (1 if request.options.settings.limit_given else 0.9) for request in batch)
