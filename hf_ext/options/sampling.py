"""How scores become a token on our engine."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from hf_ext.kernels import Truncation


class Biases:
    """Amounts to add to a token's score where it would complete a given run of tokens. -inf is a ban."""

    def __init__(self, biases: Iterable[tuple[tuple[int, ...], float]] = ()) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for run, bias in biases:
            self._after[run[:-1]][run[-1]] = self._after[run[:-1]].get(run[-1], 0) + bias
        self._sizes = sorted(set(map(len, self._after)))

    def __len__(self) -> int:
        return sum(map(len, self._after.values()))

    def after(self, tokens: np.ndarray) -> dict[int, float]:
        found: dict[int, float] = {}
        for size in self._sizes:
            if size <= len(tokens) and (more := self._after.get(tuple(tokens[len(tokens) - size :].tolist()))):
                found |= {token: found.get(token, 0) + bias for token, bias in more.items()} if found else more
        return found


@dataclass(frozen=True)
class Penalties:
    """OpenAI's: a token's score falls by `presence` once the output has it, and by `frequency` for each time."""

    presence: float = 0.0
    frequency: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.presence or self.frequency)

    def biases(self, output: np.ndarray) -> dict[int, float]:
        tokens, counts = np.unique(output if self else output[:0], return_counts=True)
        return dict(zip(tokens.tolist(), (-self.presence - self.frequency * counts).tolist(), strict=True))


@dataclass(frozen=True)
class Sampling:
    """What transformers' processors would do, in this order. Without `cut_offs`, the choice is greedy."""

    early_biases: Biases = field(default_factory=Biases)
    repetition_penalty: float = 1.0
    penalty_starts: tuple[int, ...] = ()  # for each output, how many tokens of padding the penalty ignores
    biases: Biases = field(default_factory=Biases)
    penalties: Penalties = Penalties()
    no_repeat_ngram_size: int = 0
    min_length: int = 0  # prompt included
    min_new_tokens: int = 0
    temperature: float = 1.0
    cut_offs: Truncation | None = None  # top-k, top-p and min-p

    @property
    def adjusts_scores(self) -> bool:
        bans = self.no_repeat_ngram_size or self.min_length or self.min_new_tokens
        return bool(self.early_biases or self.biases or self.penalties or bans or self.repetition_penalty != 1)

    def biases_after(self, tokens: np.ndarray, start: int, eos_ids: Iterable[int]) -> dict[int, float]:
        """The biases and bans that follow the penalty, for an output that begins at `tokens[start]`."""
        biases, size = self.biases.after(tokens), self.no_repeat_ngram_size
        if self.penalties:
            found = self.penalties.biases(tokens[start:])
            biases = found | {token: found.get(token, 0) + bias for token, bias in biases.items()}
        if len(tokens) < max(self.min_length, start + self.min_new_tokens):
            biases |= dict.fromkeys(eos_ids, -math.inf)
        if 0 < size <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(tokens, size)
            begun = (ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1)
            biases |= dict.fromkeys(ngrams[begun, -1].tolist(), -math.inf)
        return biases
