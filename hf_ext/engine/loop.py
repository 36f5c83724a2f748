"""Run requests in transformers' own loop, which can do whatever `model.generate` can."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from transformers import LogitsProcessor, MaxLengthCriteria, MaxTimeCriteria, PreTrainedModel

from hf_ext.devices import input_device, send
from hf_ext.engine import user_cache
from hf_ext.engine.base import Completions, Listener, by_prompt, report
from hf_ext.engine.loop_scores import LoopScores
from hf_ext.engine.model import evaluating
from hf_ext.engine.sampler import add_biases
from hf_ext.frame import running
from hf_ext.grammar.state import eos_masks_for
from hf_ext.kernels import NoiseRule, noise_streams
from hf_ext.options.request import Request
from hf_ext.plugins.history import GrowingRows, History
from hf_ext.prompts.media import can_batch, media_inputs
from hf_ext.results import Completion
from hf_ext.sequence.masks import Masker
from hf_ext.sequence.sequence import begin
from hf_ext.watermark.picker import check_no_other_mark, join, one_hot_pick
from hf_ext.watermark.variety import Openings


@dataclass
class LoopRoute:
    model: PreTrainedModel
    batch_size: int

    def batches(self, requests: list[Request]) -> list[list[Request]]:
        """Group whole prompts into padded batches, each of which `run` would run as one.

        A batch ends with the context of its longest prompt, which must not cut others short. A limit that the caller
        did not set may give way by a tenth, or a small context would allow no batches at all.
        """
        batches: list[list[Request]] = []
        unfilled: list[list[Request]] = []
        for samples in by_prompt(requests):
            batch = next((b for b in unfilled if self._can_share(b[0], samples[0]) and _fits(b + samples)), None)
            if batch is None:
                batches.append(batch := [])
                unfilled = [*unfilled[-self.batch_size :], batch]
            batch += samples
            if len(by_prompt(batch)) == self.batch_size:
                unfilled.remove(batch)
        rooms = zip(batches, map(_room, batches), strict=True)
        return [[replace(request, limit=min(request.limit, room)) for request in batch] for batch, room in rooms]

    def _pad(self, requests: list[Request]) -> tuple[torch.Tensor, torch.Tensor]:
        """The prompts' ids and attention mask. Encoders are trained with padding on the right."""
        settings, device = requests[0].options.settings, input_device(self.model)
        rows = [torch.tensor(request.prompt.ids) for request in requests]
        side = "right" if settings.encoder_decoder else "left"
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, settings.pad_id, side)
        mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), True, 0, side)
        return ids.to(device), mask.to(device)

    def _can_share(self, first: Request, other: Request) -> bool:
        """Whether two requests' options allow them in one padded batch."""
        settings, others = first.options.settings, other.options.settings
        return (
            not settings.assisted  # transformers drafts for one row only
            and (settings.kwargs, settings.processors, settings.criteria, settings.adapter)
            == (others.kwargs, others.processors, others.criteria, others.adapter)
            and (len(first.prompt.ids) == len(other.prompt.ids) or not settings.min_length or settings.encoder_decoder)
            and can_batch(first.prompt.media, other.prompt.media)
            and (first.limit == other.limit or not settings.forces_eos or not settings.limit_given)
            and (first.seed.value == other.seed.value or not _uses_torch_generator(first))
            and _uses_torch_generator(first) == _uses_torch_generator(other)
        )

    def run(self, requests: list[Request], listen: Listener | None = None) -> Completions:
        batches = self.batches(requests)
        if len(batches) > 1 and any(request.options.settings.user_cache is not None for request in requests):
            raise ValueError("A cache of yours serves one batch, and these prompts need several. Leave it out.")
        for batch in batches:
            ids, mask = self._pad([samples[0] for samples in by_prompt(batch)])
            with evaluating(self.model), _seeded(batch[0], input_device(self.model)):
                completions = _LoopCall(batch, ids.shape[1], listen).generate(self.model, ids, mask)
            yield from completions


def _room(batch: list[Request]) -> int:
    settings = batch[0].options.settings
    return settings.context - settings.start(max(len(request.prompt.ids) for request in batch))


def _fits(batch: list[Request]) -> bool:
    room = _room(batch)
    return all(room >= request.limit * (1 if request.options.settings.limit_given else 0.9) for request in batch)


def _uses_torch_generator(request: Request) -> bool:
    """Whether transformers samples. One-hot scores would leave beams no choice, and make an assistant overconfident."""
    settings = request.options.settings
    own_sampler = settings.beams > 1 or settings.has_assistant or settings.has_own_loop
    return settings.do_sample and own_sampler and request.options.watermark is None


@contextlib.contextmanager
def _seeded(request: Request, device: torch.device) -> Iterator[None]:
    if not _uses_torch_generator(request):
        yield
        return
    seed = int(np.random.SeedSequence([request.seed.value, request.seed.label]).generate_state(1)[0])
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


class _LoopCall(LogitsProcessor):
    """One call of `model.generate`. It is that call's logits processor and streamer, and has its criterion."""

    def __init__(self, requests: list[Request], width: int, listen: Listener | None) -> None:
        self._requests, self._listen = requests, listen
        self._settings = settings = requests[0].options.settings
        self._start, self._prompts = settings.start(width), len(requests) // settings.samples
        begun = [begin(request) for request in requests]
        self._sequences, self._transcripts = [pair[0] for pair in begun], [pair[1] for pair in begun]
        self._appends_only = settings.beams == 1 and not settings.assisted and not settings.has_own_loop
        self._rows: GrowingRows | History = GrowingRows(self._sequences, self._start)
        if not self._appends_only:
            # Beams and drafts explore with copies. The transcripts get only the tokens that are kept.
            fresh = [sequence.copy() for sequence in self._sequences[:: settings.samples]]
            self._rows = History(lambda prompt, _: fresh[prompt].copy(), self._start, self._start)
            self._sequences = [fresh[i // settings.samples].copy() for i in range(len(requests))]
            for sequence, transcript in zip(self._sequences, self._transcripts, strict=True):
                sequence.transcript = transcript
        self._masker = Masker(settings.pad_id, strict=settings.beams == 1 and not settings.assisted)
        is_seeded = settings.do_sample and not _uses_torch_generator(requests[0])
        self._picker = _SeededPicker(requests, self._start) if is_seeded else None
        self._past_prompt = False
        counts = [request.options.logprobs for request in requests[:: settings.samples]]
        asked = any(count is not None for count in counts)
        self._scores = LoopScores([count or 0 for count in counts], self._start) if asked else None
        self._relayed = torch.empty(len(requests), 0, dtype=torch.long)  # the output so far, where `put` receives it

    def __deepcopy__(self, memo: object) -> Self:
        return self  # PEFT copies a call's keywords

    def generate(self, model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor) -> list[tuple[int, Completion]]:
        settings = self._settings
        relayed = self._listen is not None and not self._appends_only
        cache, copies = settings.user_cache, max(settings.beams, settings.samples)
        record = None if cache is None else user_cache.prepare(cache, model, ids, mask, copies)
        with contextlib.nullcontext() if self._scores is None else self._scores.first_in(model, self):
            output = model.generate(
                **settings.kwargs | ({"streamer": self} if relayed else {}) | self._inputs(model, ids, mask),
                max_new_tokens=max(request.limit for request in self._requests),
                logits_processor=[*settings.processors, self],  # transformers is slow to inspect a bound method
                stopping_criteria=[*([] if self._appends_only else settings.criteria), self._stop],
            )
        if record is not None and settings.beams == 1:  # the cache of a beam search holds other rows than it returns
            record.add(output[:, self._start :])
        if not self._appends_only and not relayed:
            self._keep(output[:, self._start :])
            self._add_scores(output[:, self._start :])
        for sequence in self._sequences:
            sequence.finish("length" if settings.max_time else "stop")
        report(self._transcripts, self._listen)
        return [
            (r.index, transcript.completion()) for r, transcript in zip(self._requests, self._transcripts, strict=True)
        ]

    def _inputs(self, model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor) -> dict[str, Any]:
        settings, media = self._settings, [request.prompt.media for request in self._requests if request.prompt.media]
        inputs: dict[str, Any] = {}
        if media and settings.beams == 1:
            # transformers would copy each image in place, which reorders them where a prompt has several.
            ids, mask = (rows.repeat_interleave(settings.samples, 0) for rows in (ids, mask))
            inputs["num_return_sequences"] = 1
        if media:
            side: Literal["left", "right"] = "right" if settings.encoder_decoder else "left"
            inputs |= media_inputs(media[:: len(media) // len(ids)], ids, mask, side, model.dtype)
        if settings.adapter is not None:  # PEFT repeats the names for beams, but not for samples
            inputs["adapter_names"] = [settings.adapter] * (len(self._requests) if settings.beams == 1 else len(ids))
        return inputs | {"input_ids": ids, "attention_mask": mask}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        if self._picker is not None:
            self._picker.join()
        if settings.has_foreign_assistant and (found := running()) and found.foreign_draft:
            return scores
        penalties = [request.options.settings.penalties for request in self._requests[:: settings.samples]]
        if any(penalties):
            outputs, copies = input_ids[:, self._start :].cpu().numpy(), len(input_ids) // self._prompts
            biases = tuple(penalties[row // copies].biases(output) for row, output in enumerate(outputs))
            add_biases(scores := scores.float().clone(), biases)
        vocabulary = self._requests[0].options.controls.vocabulary
        ends = eos_masks_for(vocabulary, scores.shape[1], settings.eos_ids, settings.known_eos_ids)
        sequences = self._rows.sequences(input_ids, len(input_ids) // self._prompts)
        masks = [sequence.fill(ends) for sequence in sequences]
        if self._scores is not None:
            self._scores.restrict(masks)
        return self._masker.apply(scores, sequences, masks, ends)

    def _stop(self, input_ids: torch.Tensor, scores: torch.Tensor | None, **kwargs: object) -> torch.Tensor:
        sequences = self._rows.sequences(input_ids, len(input_ids) // self._prompts)
        if self._scores is not None:
            self._scores.settle(input_ids[:, self._start :])
        if self._appends_only:
            self._add_scores(input_ids[:, self._start :])
            for criterion in self._settings.criteria:
                stopped = torch.as_tensor(criterion(input_ids, scores, **kwargs)).expand(len(sequences))
                for sequence in itertools.compress(sequences, stopped.tolist()):
                    sequence.finish("length" if isinstance(criterion, MaxLengthCriteria | MaxTimeCriteria) else "stop")
            report(self._transcripts, self._listen)
        return send(np.array([sequence.finish_reason is not None for sequence in sequences]), input_ids.device)

    def put(self, tokens: torch.Tensor) -> None:
        if self._past_prompt:
            self._keep(tokens := tokens.reshape(len(self._sequences), -1))
            if self._scores is not None:
                self._relayed = torch.cat([self._relayed, tokens], 1)
                self._scores.settle(self._relayed)
                self._add_scores(self._relayed)
            report(self._transcripts, self._listen)
        self._past_prompt = True

    def end(self) -> None:
        pass

    def _add_scores(self, outputs: torch.Tensor) -> None:
        """Give each transcript the scores of the tokens that it has gained."""
        if self._scores is not None:
            for row, (transcript, output) in enumerate(zip(self._transcripts, outputs.cpu().numpy(), strict=True)):
                if (scores := transcript.scores) is not None:
                    ends = range(len(scores) + 1, transcript.length + 1)
                    scores += [self._scores.of(row // self._settings.samples, output[:end]) for end in ends]

    def _keep(self, tokens: torch.Tensor) -> None:
        settings = self._settings
        for sequence, row in zip(self._sequences, tokens.tolist(), strict=True):
            for token in row:
                # Here only padding shows that a criterion of the caller's ended the row.
                if settings.criteria and token == settings.pad_id and token not in settings.eos_ids:
                    sequence.finish("stop")
                sequence.feed(token)


class _SeededPicker(LogitsProcessor):
    """Makes the picks that our own engine would, each row under its own seed and key."""

    def __init__(self, requests: list[Request], start: int) -> None:
        self._schemes = {request.options.watermark for request in requests if request.options.watermark}
        self._labels = torch.tensor([request.seed.label for request in requests])
        self._rows: dict[NoiseRule, list[int]] = defaultdict(list)
        for row, request in enumerate(requests):
            self._rows[request.noise_rule(start)].append(row)
        self._start, self._openings = start, Openings()
        self._varied = [row if request.variety else None for row, request in enumerate(requests)]

    def join(self) -> None:
        found = running()
        if found is None:
            raise ValueError("This model's generate() hides its logits processors, so hf_ext cannot sample from it.")
        for scheme in self._schemes:
            check_no_other_mark(found.call, scheme)
        join(self, found)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if (found := running()) and found.foreign_draft:
            return scores
        ids, streams = input_ids.cpu(), np.empty((len(input_ids), 5), np.int64)
        unfinished = self._openings.unfinished(self._varied, ids.numpy()[:, self._start :])

        def fill(rows: list[int], rule: NoiseRule) -> None:
            streams[rows] = noise_streams(ids[rows], torch.full((len(rows),), ids.shape[1]), self._labels[rows], rule)

        for rule, rows in self._rows.items():
            fill(rows, rule)
            if unfinished and (opening := [row for row in rows if row in unfinished]):
                fill(opening, rule.unmarked)
        tokens, one_hot = one_hot_pick(scores, send(streams, scores.device))
        self._openings.record(unfinished, scores, tokens)
        return one_hot
