"""What a model keeps for each token and each sequence, as its trial found."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Reach(NamedTuple):
    """How far back an attention layer sees: all the way, over a sliding window, or to the start of a chunk."""

    size: int | None = None
    is_chunked: bool = False

    def first_seen(self, position: Any) -> Any:
        """The earliest position that this one attends to. It takes an integer, an array or a tensor."""
        if self.size is None:
            return position * 0
        return position - position % self.size if self.is_chunked else position - self.size + 1


@dataclass
class Layout:
    """It names modules and holds none, so that a `PrefixCache` does not keep a model alive."""

    reaches: dict[int, Reach] = field(default_factory=dict)  # by the number of each layer that stores keys
    devices: dict[int, torch.device] = field(default_factory=dict)  # the same
    attention: dict[int, Reach] = field(default_factory=dict)  # by the id of each attention module
    attention_calls: int = 0  # in one pass
    expanded: set[int] = field(default_factory=set)  # layers that compute their keys from what they store, as in MLA
    recurrent: list[str] = field(default_factory=list)  # the names of the modules that have a state
    is_stepwise: bool = False  # whether those go on from a state only one token at a time
    token_bytes: dict[Reach, Counter[torch.device]] = field(default_factory=lambda: defaultdict(Counter))
    state_bytes: int = 0  # of one sequence

    @property
    def splits_anywhere(self) -> bool:
        """Whether a sequence can go on from any token that was computed, and not only from the end of a run."""
        return not self.recurrent and all(reach.size is None for reach in self.token_bytes)
