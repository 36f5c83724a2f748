"""Stop strings as an automaton over whole tokens, so that matching is a few tensor look-ups.

It is Aho-Corasick's automaton over bytes, composed with each token's bytes. Most tokens act alike, so the
table has a column for each kind of token and not for each token.
"""

import functools
from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from hf_ext.tokens import Vocabulary

MAX_BYTES = 256  # of stop strings in all; the table grows with the square of this


def _byte_automaton(stops: tuple[bytes, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the next state for each state and byte, and whether a stop string ends in each state."""
    children: list[dict[int, int]] = [{}]
    ends = set()
    for stop in stops:
        state = 0
        for byte in stop:
            state = children[state].setdefault(byte, len(children))
            if state == len(children):
                children.append({})
        ends.add(state)
    moves, hits = np.zeros((len(children), 256), np.int32), np.zeros(len(children), bool)
    queue = deque([(0, 0)])  # each state, with the state of its longest proper suffix
    while queue:
        state, suffix = queue.popleft()
        moves[state], hits[state] = moves[suffix], state in ends or hits[suffix]
        for byte, child in children[state].items():
            queue.append((child, int(moves[state, byte])))
            moves[state, byte] = child
    return moves, hits


def _columns(vocabulary: Vocabulary) -> tuple[np.ndarray, list[np.ndarray]]:
    """The ids, longest first, and for each offset the byte there of every token long enough."""
    lengths = np.array([len(piece) for piece in vocabulary.pieces])
    order = np.argsort(-lengths, kind="stable")
    starts = (np.cumsum(lengths) - lengths)[order]
    blob = np.frombuffer(b"".join(vocabulary.pieces), np.uint8)
    return order, [blob[starts[: np.count_nonzero(lengths > i)] + i] for i in range(lengths.max())]


class Automaton:
    """Follows rows of token ids. A state's lowest bit says that a stop string ended within the last token."""

    def __init__(self, vocabulary: Vocabulary, stops: tuple[bytes, ...]) -> None:
        self.window = max(map(len, stops))  # a state depends on no more non-empty tokens than this
        moves, hits = _byte_automaton(stops)
        states = len(moves)

        def from_every_state(data: bytes) -> np.ndarray:
            state, hit = np.arange(states), np.zeros(states, bool)
            for byte in data:
                state = moves[state, byte]
                hit |= hits[state]
            return 2 * state + hit

        # What each token does from the empty state.
        order, columns = vocabulary.derived(_columns)
        state, hit = np.zeros(len(order), np.int32), np.zeros(len(order), bool)
        for column in columns:
            moved = state[: len(column)] = moves.take(state[: len(column)] * 256 + column)
            hit[: len(column)] |= hits.take(moved)
        alone = np.empty(len(order), np.int64)
        alone[order] = 2 * state + hit

        # From another state, a token acts differently only if it begins with the rest of a stop string,
        # or lies wholly inside one.
        rests = sorted({stop[i:] for stop in stops for i in range(1, len(stop))}, key=len)
        finishes = [np.zeros(states, np.int64)]
        head = np.zeros(len(order), np.int64)
        for rest in rests:
            if tokens := vocabulary.starting_with(rest):
                head[tokens] = len(finishes)
                finishes.append(from_every_state(rest) & 1)
        pairs, kinds = np.unique(head * 2 * states + alone, return_inverse=True)
        table = [from_every_state(b""), *(finishes[pair // (2 * states)] | pair % (2 * states) for pair in pairs)]
        kinds = np.append(kinds + 1, 0)  # kind 0 has no bytes, as every id beyond the vocabulary
        kinds[order[len(columns[0]) :]] = 0
        for token in {token for rest in rests for token in vocabulary.prefixes_of(rest)}:
            kinds[token] = len(table)
            table.append(from_every_state(vocabulary[token]))

        # Indexed by kind + state, whatever the state's lowest bit.
        flat = torch.from_numpy(np.repeat(np.stack(table).astype(np.int32), 2, axis=1).ravel())
        self._tables = {flat.device: (torch.from_numpy(kinds.astype(np.int32) * 2 * states), flat)}

    def _on(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        if device not in self._tables:
            kinds, table = self._tables[torch.device("cpu")]
            self._tables[device] = kinds.to(device), table.to(device)
        return self._tables[device]

    def _kinds(self, ids: torch.Tensor) -> torch.Tensor:
        kinds = self._on(ids.device)[0]
        return kinds[ids.clamp(-1, len(kinds) - 1)]

    def step(self, states: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The states after one more token for each row. Rows begin in state 0."""
        return self._on(tokens.device)[1][self._kinds(tokens) + states]

    def ends_in_last(self, ids: torch.Tensor) -> torch.Tensor:
        """Whether a stop string ends within each row's last token."""
        kinds = self._kinds(ids)
        table = self._on(ids.device)[1]
        state = kinds.new_zeros(len(ids))
        for column in _empties_first(kinds[:, :-1])[:, -self.window :].unbind(1):
            state = table[column + state]
        return (table[kinds[:, -1] + state] & 1).bool()

    def ends_anywhere(self, ids: torch.Tensor, exempt: int) -> torch.Tensor:
        """Whether each row holds a stop string that ends after its first `exempt` tokens."""
        kinds = self._kinds(ids)
        later = (kinds[:, exempt:] > 0).sum(1, keepdim=True)  # these tokens are still the last, once empties move
        kinds = _empties_first(kinds)
        table = self._on(ids.device)[1]
        # Every position at once: after k rounds, each state has seen the k tokens up to its own.
        states = table[kinds]
        for _ in range(min(self.window, ids.shape[1]) - 1):
            states = table[kinds + torch.nn.functional.pad(states[:, :-1], (1, 0))]
        counts = torch.arange(ids.shape[1], 0, -1, device=ids.device) <= later
        return ((states & 1).bool() & counts).any(1)


def _empties_first(kinds: torch.Tensor) -> torch.Tensor:
    return kinds.gather(1, (kinds > 0).to(torch.uint8).argsort(dim=1, stable=True))


def _recent(vocabulary: Vocabulary) -> Callable[[tuple[bytes, ...]], Automaton]:
    return functools.lru_cache(maxsize=8)(functools.partial(Automaton, vocabulary))


def automaton_for(vocabulary: Vocabulary, stops: tuple[bytes, ...]) -> Automaton:
    return vocabulary.derived(_recent)(stops)
