"""Record log-probabilities inside `model.generate`, in any decoding mode.

A first processor keeps the model's own distributions until the tokens after them are seen. Beams reorder rows and
drafts rewind them, so a distribution is known by its prompt and the output before it.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from transformers import LogitsProcessor, PreTrainedModel

from hf_ext.devices import send
from hf_ext.engine.logprobs import allowed_mass, gather_scores, read_scores
from hf_ext.engine.model import base_model
from hf_ext.frame import running
from hf_ext.results import TokenScore
from hf_ext.sequence.masks import Mask, stack


@dataclass
class _StepScores:
    rows: dict[int, int]  # by key
    logprobs: torch.Tensor
    masks: torch.Tensor | None = None


class LoopScores(LogitsProcessor):
    """`counts` has each prompt's number of alternatives. The output begins at index `start` of a row."""

    def __init__(self, counts: list[int], start: int) -> None:
        self._counts, self._start = counts, start
        self._pending: dict[int, _StepScores] = {}  # by the length of its outputs
        self._latest: _StepScores | None = None
        self._known: dict[int, TokenScore] = {}

    @contextlib.contextmanager
    def first_in(self, model: PreTrainedModel, companion: object) -> Iterator[None]:
        """Join the call that has the processor `companion`, ahead of its penalties.

        transformers puts those before any processor that it is given. Its list exists by the first forward pass.
        """

        def join(*_: object) -> None:
            if (found := running()) is not None and companion in found.processors:
                found.processors.insert(0, self)
                handle.remove()

        with base_model(model).register_forward_hook(join) as handle:
            yield

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if (found := running()) is None or found.draft_processors is None:
            outputs = input_ids[:, self._start :].cpu().numpy()
            rows = {key: row for row, key in enumerate(self._keys(outputs))}
            self._latest = self._pending[outputs.shape[1]] = _StepScores(rows, scores.float().log_softmax(1))
        return scores

    def restrict(self, masks: list[Mask]) -> None:
        """Note the masks of the step that has just been recorded, if one has."""
        step, self._latest = self._latest, None
        if step is not None and any(mask is not None for mask in masks):
            step.masks = send(stack(masks, step.logprobs.shape[1]), step.logprobs.device)

    def settle(self, outputs: torch.Tensor) -> None:
        """Score the tokens of these outputs that follow a kept distribution, and let the distributions go."""
        tokens = outputs.cpu().numpy()
        for length, step in self._pending.items():
            if length >= tokens.shape[1]:
                continue
            parents = [step.rows.get(key) for key in self._keys(tokens[:, :length])]
            if children := [row for row, parent in enumerate(parents) if parent is not None]:
                places = np.array([[parents[row] for row in children], tokens[children, length]])
                rows, chosen = send(places, step.logprobs.device)
                allowed = allowed_mass(step.logprobs, step.masks)[rows]
                counts = [self._counts[row * len(self._counts) // len(tokens)] for row in children]
                scores = read_scores(*gather_scores(step.logprobs[rows], chosen, max(counts), allowed), counts)
                keys = self._keys(tokens[:, : length + 1])
                self._known.update(zip((keys[row] for row in children), scores, strict=True))
        self._pending.clear()

    def of(self, prompt: int, output: np.ndarray) -> TokenScore:
        """The score of the last token of `output`."""
        if (score := self._known.get(_key(prompt, output))) is None:
            raise ValueError(
                "This decoding loop does not show each token to its logits processors and stopping criteria, "
                "so its log-probabilities are unknown. Leave out logprobs=."
            )
        return score

    def _keys(self, outputs: np.ndarray) -> list[int]:
        return [_key(row * len(self._counts) // len(outputs), output) for row, output in enumerate(outputs)]


def _key(prompt: int, output: np.ndarray) -> int:
    return hash((prompt, output.tobytes()))
