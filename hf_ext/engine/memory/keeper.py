"""Keep finished sequences in the tree, for later ones to share."""

from collections import Counter, OrderedDict

import torch

from hf_ext.devices import free_bytes
from hf_ext.engine.memory.pool import SMALL_BYTES
from hf_ext.engine.memory.tree import Branch, Holder, Run, Tree

_SHARE_OF_MEMORY = 0.25


class Keeper(Holder):
    """Holds up to `max_tokens`, or else a share of the free memory. The least recently used go first."""

    def __init__(self, tree: Tree, max_tokens: int | None = None) -> None:
        self.tree, self._max_tokens, self._tokens = tree, max_tokens, 0
        self._runs: OrderedDict[Run, None] = OrderedDict()  # a parent always counts as used after its children
        self.is_closed = False
        self._token_bytes = sum(tree.layout.token_bytes.values(), Counter[torch.device]())

    def keep(self, branch: Branch) -> None:
        """Hold what has been computed of a branch that is about to end."""
        tip = branch.tip
        if len(tip.holders) == 1 and not tip.children and tip.computed > tip.start:
            self.tree.rewind(branch, tip.computed)
            self.tree.trim(tip, has_ended=True)
        for run in reversed(tip.path()):
            if run.computed == run.end and not self.is_closed:
                self._tokens += 0 if run in self._runs else len(run.tokens)
                self._use(run)
        while (excess := self._excess()) > 0:
            self._forget(excess)

    def note_split(self, head: Run) -> None:
        for run in reversed(head.path()):
            self._use(run)

    def keep_only(self, run: Run | None) -> None:
        """Forget all but the path to `run`."""
        path = set(() if run is None else run.path())
        for other in [other for other in self._runs if other not in path]:
            self._release(other)

    def give_up_half(self) -> bool:
        """False if it holds nothing."""
        goal, had_some = self._tokens // 2, bool(self._runs)
        while self._tokens > goal:
            self._forget(self._tokens - goal)
        return had_some

    def _use(self, run: Run) -> None:
        run.holders.add(self)
        self._runs[run] = None
        self._runs.move_to_end(run)

    def _excess(self) -> int:
        """In tokens."""
        if self._max_tokens is not None and self._tokens > self._max_tokens:
            return self._tokens - self._max_tokens
        sizes = self._token_bytes or Counter({self.tree.layout.devices[0]: 0})
        for device, token_bytes in sizes.items():
            held = self._tokens * token_bytes + len(self._runs) * self.tree.layout.state_bytes // len(sizes)
            if held > SMALL_BYTES and (over := held - _SHARE_OF_MEMORY * (held + free_bytes(device))) > 0:
                return 1 + int(self._tokens * over / held)
        return 0

    def _forget(self, tokens: int) -> None:
        """Up to so many tokens from the end of the oldest run, or all of it if it cannot be cut there."""
        run = next(iter(self._runs))
        if tokens < len(run.tokens) and self.tree.can_split(run, run.end - tokens):
            self._runs.move_to_end(self.tree.split(run, run.end - tokens), last=False)
        self._release(run)

    def _release(self, run: Run) -> None:
        del self._runs[run]
        self._tokens -= len(run.tokens)
        self.tree.release(run, self)
