"""A watermark's checked settings: all that the picker and the detectors need."""

import warnings
from dataclasses import dataclass, field
from typing import Literal, NoReturn, Self

from hf_ext.checks import check_count
from hf_ext.kernels import NoiseRule
from hf_ext.watermark.keys import Key, derive_key
from hf_ext.wording import Term, Wording, option

Variety = bool | Literal["auto"]

_UNLIMITED = 2**31 - 1


@dataclass(frozen=True)
class Scheme:
    key: Key = field(repr=False)
    algorithm: str
    alpha: float
    context_width: int
    deduplicate_contexts: str
    deduplicate_contexts_max_history: int | None
    prf: str
    allow_target_only_watermarking: bool
    variety: Variety
    enforce: bool

    def __post_init__(self) -> None:
        _check_choice(option("algorithm"), self.algorithm, "gumbel", "dual_key_gumbel")
        _check_choice("deduplicate_contexts", self.deduplicate_contexts, "single_turn", "all", "none")
        _check_choice("prf", self.prf, "philox")
        if isinstance(self.alpha, bool) or not isinstance(self.alpha, int | float):
            raise TypeError(f"alpha must be a number, got {type(self.alpha).__name__}.")
        if not 0 <= self.alpha <= 1:
            raise ValueError(Wording(option("alpha"), f" must be from 0 to 1, got {self.alpha}."))
        for name in ("allow_target_only_watermarking", "enforce"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False.")
        if not isinstance(self.variety, bool) and self.variety != "auto":
            raise ValueError('variety must be "auto", True or False.')
        check_count(option("context_width"), self.context_width, 1)
        history = self.deduplicate_contexts_max_history
        if history is not None:
            check_count("deduplicate_contexts_max_history", history, 1)

        if self.context_width > 16:
            risk = " above 16, one edit erases the mark from many tokens. The default is 4."
            _warn(Wording("With ", option("context_width"), risk))
        if self.deduplicate_contexts == "none":
            _warn('deduplicate_contexts="none" can trap the output in a loop. Prefer "single_turn".')
        elif history is not None and history < 1024:
            _warn("A deduplicate_contexts_max_history below 1024 misses longer loops. The default is 8192.")

    def with_key(self, key: Key) -> Self:
        """Unlike `dataclasses.replace`, this does not warn again."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), key=key)
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("Pickling would save a watermark's key. Pickle a GumbelWatermark built with key_file= instead.")

    @property
    def varies(self) -> bool:
        """Whether a new output gets an unmarked opening."""
        return self.variety is not False

    @property
    def weighted_keys(self) -> tuple[tuple[int, float], ...]:
        """Each key that marks tokens, with the share of tokens it marks."""
        if self.algorithm == "gumbel":
            return ((self.key, 1.0),)
        keys = (derive_key(self.key, "key_a"), 1.0 - self.alpha), (derive_key(self.key, "key_b"), self.alpha)
        return tuple(pair for pair in keys if pair[1] > 0)

    def noise_rule(self, seed: int, start: int) -> NoiseRule:
        """The rule for output that begins at index `start`."""
        keys = self.weighted_keys
        history = min(self.deduplicate_contexts_max_history or _UNLIMITED, _UNLIMITED)
        return NoiseRule(
            seed=seed,
            start=start,
            keys=(keys[0][0], keys[-1][0]),
            alpha=keys[-1][1],
            width=self.context_width,
            history=0 if self.deduplicate_contexts == "none" else history,
            history_start=0 if self.deduplicate_contexts == "all" else start,
        )


def _check_choice(name: str | Term, value: object, *choices: str) -> None:
    if value not in choices:
        shown = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"  # might be the key
        raise ValueError(Wording(name, f" must be {' or '.join(map(repr, choices))}, got {shown}."))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
