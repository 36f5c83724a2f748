"""Read the stop-strings argument, and find a stop string in an answer as it arrives."""

import copy
from collections.abc import Sequence
from typing import Self

from hf_ext.reasoning.machine import Machine, Piece, Section
from hf_ext.tokens import Scanner, Vocabulary

StopArgument = str | Sequence[str] | Sequence[Sequence[str]]
Stops = tuple[bytes, ...]

_MAX_BYTES = 4096  # the automaton's table grows with the square of this


def read_stops(stop_strings: StopArgument) -> tuple[list[Stops], bool]:
    """Return the lists of stop strings, and whether there is one for each prompt."""
    given = [stop_strings] if isinstance(stop_strings, str) else stop_strings
    if not isinstance(given, list | tuple):
        raise TypeError(
            f"Stop strings must be a string, a list, or a list for each prompt, got {type(given).__name__}."
        )
    if not given:
        raise ValueError("The list of stop strings is empty. Give at least one.")
    per_prompt = all(isinstance(item, list | tuple) for item in given)
    return [_encode(stops) for stops in (given if per_prompt else [given])], per_prompt


def _encode(stops: Sequence[object]) -> Stops:
    encoded = tuple(stop.encode() for stop in stops if isinstance(stop, str))
    if len(encoded) < len(stops):
        raise TypeError("Stop strings must be all strings, or all lists of strings with one list for each prompt.")
    if not all(encoded):
        raise ValueError("An empty stop string would match everywhere. Remove it.")
    if sum(map(len, encoded)) > _MAX_BYTES:
        raise ValueError(f"One prompt's stop strings may total {_MAX_BYTES} bytes. Use fewer or shorter ones.")
    return encoded


class StopFinder:
    """Holds back what may be the start of a stop string. Of those complete, the one that begins first wins."""

    def __init__(self, stops: Stops) -> None:
        self._scanner = Scanner(stops)
        self.held = b""
        self.found: bytes | None = None

    def feed(self, data: bytes) -> int:
        """Read more, and return how many more bytes are now known to come before any stop string."""
        if self.found is not None:
            return 0
        data = self.held + data
        clear, self.found = self._scanner.find(data, final=True)
        if self.found is None:
            clear, _ = self._scanner.find(data, final=False)
        self.held = data[clear:] if self.found is None else b""
        return clear

    def flush(self) -> int:
        """End this stretch of the answer, and return how many bytes were held."""
        held, self.held = self.held, b""
        return len(held)


class StopRow:
    """Whether one row's answer holds a stop string yet."""

    def __init__(self, vocabulary: Vocabulary, machine: Machine | None, stops: Stops) -> None:
        self._vocabulary, self._machine, self._finder = vocabulary, machine, StopFinder(stops)

    @property
    def stopped(self) -> bool:
        return self._finder.found is not None

    def feed(self, token: int) -> None:
        data = self._vocabulary[token]
        for piece in [Piece(Section.CONTENT, 0, data)] if self._machine is None else self._machine.feed(data):
            if piece.section is Section.CONTENT:
                self._finder.feed(piece.data)
            elif piece.section is Section.RAW:
                self._finder.flush()

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._machine, clone._finder = self._machine and self._machine.copy(), copy.copy(self._finder)
        return clone
