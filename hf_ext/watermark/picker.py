"""The last logits processor of a watermarked call: it makes the keyed pick and returns one-hot scores."""

import math
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import LogitNormalization, LogitsProcessor

from hf_ext.devices import send
from hf_ext.frame import Call, CallFinder, Running
from hf_ext.kernels import NoiseRule, Truncation, noise_streams, sample
from hf_ext.watermark.scheme import Scheme
from hf_ext.watermark.variety import Openings
from hf_ext.wording import Term, Wording


def draw_seed() -> int:
    """Take a seed for throwaway noise from torch's generator, so that `torch.manual_seed` governs it."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def check_markable(scheme: Scheme, beams: int, greedy: bool, foreign_assistant: bool) -> None:
    if beams > 1:
        raise ValueError("Beam search cannot be watermarked. Pass num_beams=1 and do_sample=True.")
    if greedy:
        advice = Term("Pass do_sample=True, and no top_k=1.", "Give --top-k a value other than 1.")
        raise ValueError(Wording("Greedy decoding cannot be watermarked. ", advice))
    if foreign_assistant and not scheme.allow_target_only_watermarking:
        raise ValueError(
            "An assistant with another tokenizer cannot mark its drafts, so few are accepted. Use one "
            "with the same tokenizer, or GumbelWatermark(..., allow_target_only_watermarking=True)."
        )


def check_no_other_mark(call: Call, scheme: Scheme) -> None:
    """A second watermark in one call would find the scores already one-hot."""
    if any(other != scheme for other in call.state(Scheme, set[Scheme])):
        raise ValueError("This generate() call has two different watermarks. Pass only one.")


@dataclass
class Marking:
    """How one call is marked."""

    noise: NoiseRule
    varied: bool
    openings: Openings = field(default_factory=Openings)
    length: int | None = None  # of the rows last seen in a user's own loop

    def names(self, call: Call, ids: np.ndarray) -> Sequence[Hashable]:
        """Tell the rows apart: by their places in transformers' loops, and by their prompts in others."""
        if call.appends_only or call.assisted:
            return range(len(ids))
        return [row.tobytes() for row in ids[:, : self.noise.start]]


class Picker(LogitsProcessor):
    """A pure function of the call's seed and the prefix, so drafts, probes and rewinds change nothing."""

    def __init__(self, scheme: Scheme, prompt_length: int | None = None) -> None:
        self.scheme = scheme
        self.finder = CallFinder("GumbelLogitsProcessor", prompt_length)

    def marking(self, call: Call) -> Marking:
        """Check that the call can be marked. The first use draws the seed."""
        check_no_other_mark(call, self.scheme)
        call.state(Scheme, set[Scheme]).add(self.scheme)
        return call.state(Picker, lambda: self._begin(call))

    def _begin(self, call: Call) -> Marking:
        check_markable(self.scheme, call.num_beams, call.greedy, call.foreign_assistant)
        if call.output_scores:
            warnings.warn(
                "A watermark makes the scores one-hot, so output_scores=True tells nothing about "
                "probabilities. Use output_logits=True.",
                stacklevel=2,
            )
        start = self.finder.start(call)
        return Marking(self.scheme.noise_rule(draw_seed(), start), self._varies(begun=call.prompt_length > start))

    def _varies(self, begun: bool) -> bool:
        if begun and self.scheme.variety is True:
            _warn_of_unseen_output()
        return not begun if self.scheme.variety == "auto" else self.scheme.variety

    def _follow_own_loop(self, marking: Marking, input_ids: torch.Tensor) -> None:
        """Nothing announces a user's next loop but rows that are back at their prompts."""
        start, length = marking.noise.start, input_ids.shape[1]
        if marking.length is None:
            marking.varied = self._varies(begun=length > start)
        elif length == start != marking.length and self._varies(begun=False):
            marking.noise, marking.openings = self.scheme.noise_rule(draw_seed(), start), Openings()
            marking.varied = True
        marking.length = length

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        found = self.finder.find(input_ids)
        call, marking = found.call, self.marking(found.call)
        if found.foreign_draft:
            return scores
        if call.own_loop:
            self._follow_own_loop(marking, input_ids)
        (rows, length), rule = input_ids.shape, marking.noise
        ids = input_ids.to(scores.device)
        ends, labels = torch.full((rows,), length, device=ids.device), torch.arange(rows, device=ids.device)
        streams, unfinished = noise_streams(ids, ends, labels, rule), {}
        if marking.varied:
            on_host = input_ids.cpu().numpy()
            unfinished = marking.openings.unfinished(marking.names(call, on_host), on_host[:, rule.start :])
        if unfinished:
            unmarked = send(np.isin(np.arange(rows), list(unfinished)), ids.device)
            streams = torch.where(unmarked[:, None], noise_streams(ids, ends, labels, rule.unmarked), streams)
        tokens, one_hot = one_hot_pick(scores, streams)
        marking.openings.record(unfinished, scores, tokens)
        return one_hot


def _warn_of_unseen_output() -> None:
    warnings.warn(
        "The output had begun before this call or loop, so the watermark's variety starts its unmarked opening afresh. "
        "An output that is written a few tokens at a time then has no mark. Leave out variety=True, or "
        "in your own loop keep one GumbelLogitsProcessor and one thread for all steps.",
        stacklevel=3,
    )


def one_hot_pick(scores: torch.Tensor, streams: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's Gumbel-max token, and scores from which any sampler draws it."""
    tokens, starved = sample(scores, None, Truncation(), streams)
    # A row with no finite score stays that way, so that sampling fails as it would without us.
    chosen = scores.new_zeros(len(scores)).masked_fill_(starved, -math.inf)
    return tokens, torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], chosen[:, None])


def join(picker: LogitsProcessor, found: Running) -> None:
    """Put a picker after the warpers, in the call's own lists."""
    if picker not in found.processors:
        normalises = bool(found.processors) and isinstance(found.processors[-1], LogitNormalization)
        found.processors.insert(len(found.processors) - normalises, picker)
    drafts = found.draft_processors
    if drafts is not None and picker not in drafts:
        # An assistant runs the target's processors and then its own warpers. Picking between the two
        # spares the draft a second temperature.
        shared = [i for i, processor in enumerate(drafts) if processor in found.processors]
        drafts.insert(shared[-1] + 1 if shared else len(drafts), picker)
