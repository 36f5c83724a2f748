"""Find a stop string in an answer as it arrives."""

from hf_ext.reasoning.machine import Piece, Section
from hf_ext.tokens import Scanner


class StopFilter:
    """Holds back what may be the start of a stop string. Of those complete, the one that begins first wins.

    One that ends within the output's first `exempt` bytes is only text. A shallow copy is independent.
    """

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._held: tuple[Piece, ...] = ()
        self.exempt = 0
        self.found: bytes | None = None

    def feed(self, piece: Piece) -> list[Piece]:
        """Return the pieces that are now known to come before any stop string."""
        if self.found is not None:
            return []
        if piece.section is Section.RAW:  # a tool's message ends this stretch of the answer
            return [*self.flush(), piece]
        if piece.section is not Section.CONTENT or not self._scanner.markers:
            return [piece]
        pending = [*self._held, piece]
        data = b"".join(part.data for part in pending)
        exempt = sum(len(part.data[: max(0, self.exempt - part.offset)]) for part in pending) if self.exempt else 0
        size, self.found = self._find(data, exempt, final=True)
        if self.found is None:
            size, _ = self._find(data, exempt, final=False)
        clear = []
        while size:
            section, offset, data = pending.pop(0)
            if len(data) > size:
                pending.insert(0, Piece(section, offset + size, data[size:]))
            clear.append(Piece(section, offset, data[:size]))
            size -= len(clear[-1].data)
        self._held = tuple(part for part in pending if part.data) if self.found is None else ()
        return clear

    def _find(self, data: bytes, exempt: int, final: bool) -> tuple[int, bytes | None]:
        at, found = self._scanner.find(data, final)
        while found is not None and at + len(found) <= exempt:
            at, found = self._scanner.find(data, final, at + 1)
        return at, found

    def flush(self) -> list[Piece]:
        held, self._held = self._held, ()
        return list(held)
