"""The last logits processor of a watermarked call: it makes the keyed pick and returns one-hot scores."""

import math
import warnings
from dataclasses import dataclass

import torch
from transformers import LogitNormalization, LogitsProcessor

from hf_ext.call import Call, CallFinder, Running
from hf_ext.kernels import NoiseRule, Truncation, noise_streams, sample
from hf_ext.watermark.scheme import Scheme


def draw_seed() -> int:
    """Take a seed for throwaway noise from torch's generator, so that `torch.manual_seed` governs it."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


@dataclass(frozen=True)
class Job:
    """Lets several calls act as one batch: they share a seed and number their rows on from `first_row`."""

    seed: int
    first_row: int = 0


class Picker(LogitsProcessor):
    """A pure function of the call's seed and the prefix, so drafts, probes and rewinds change nothing."""

    def __init__(self, scheme: Scheme, prompt_length: int | None = None, job: Job | None = None) -> None:
        self._scheme = scheme
        self._job = job
        self.finder = CallFinder("GumbelLogitsProcessor", prompt_length)

    @property
    def first_row(self) -> int:
        return self._job.first_row if self._job else 0

    def rule(self, call: Call) -> NoiseRule:
        """Check that the call can be marked and return its rule. The first use draws the seed."""
        scheme, rule = call.state(Picker, lambda: (self._scheme, self._begin(call)))
        if scheme != self._scheme:
            raise ValueError("This generate() call has two different watermarks. Pass only one.")
        return rule

    def _begin(self, call: Call) -> NoiseRule:
        if call.num_beams > 1:
            raise ValueError("Beam search cannot be watermarked. Pass num_beams=1 and do_sample=True.")
        if call.greedy:
            raise ValueError("Greedy decoding cannot be watermarked. Pass do_sample=True, and no top_k=1.")
        if call.foreign_assistant and not self._scheme.allow_target_only_watermarking:
            raise ValueError(
                "An assistant with another tokenizer cannot mark its drafts, so few are accepted. Use one "
                "with the same tokenizer, or GumbelWatermark(..., allow_target_only_watermarking=True)."
            )
        if call.output_scores:
            warnings.warn(
                "A watermark makes the scores one-hot, so output_scores=True tells nothing about "
                "probabilities. Use output_logits=True.",
                stacklevel=2,
            )
        return self._scheme.noise_rule(self._job.seed if self._job else draw_seed(), self.finder.start(call))

    def join(self, found: Running) -> None:
        """Get in line behind the warpers, in the call's own lists."""
        if self not in found.processors:
            normalises = bool(found.processors) and isinstance(found.processors[-1], LogitNormalization)
            found.processors.insert(len(found.processors) - normalises, self)
        drafts = found.draft_processors
        if drafts is not None and self not in drafts:
            # An assistant runs the target's processors and then its own warpers. Picking between the two
            # spares the draft a second temperature.
            shared = [i for i, processor in enumerate(drafts) if processor in found.processors]
            drafts.insert(shared[-1] + 1 if shared else len(drafts), self)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        found = self.finder.find(input_ids)
        rule = self.rule(found.call)
        if found.foreign_draft:
            return scores
        rows, length = input_ids.shape
        ids = input_ids.to(scores.device)
        ends = torch.full((rows,), length, device=ids.device)
        labels = torch.arange(self.first_row, self.first_row + rows, device=ids.device)
        tokens, starved = sample(scores, None, Truncation(), noise_streams(ids, ends, labels, rule))
        # A row with no finite score stays that way, so that sampling fails as it would without us.
        chosen = scores.new_zeros(rows).masked_fill_(starved, -math.inf)
        return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], chosen[:, None])
