"""Raw text that knows which of its parts came from data."""


class Filled(str):
    """A raw prompt keeps its control tokens. In `data`, its stretches of `(start, end)`, they are plain text."""

    data: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, parts: list[tuple[str, bool]]) -> "Filled":
        """Each part comes with whether it is data."""
        filled, start = cls("".join(text for text, _ in parts)), 0
        for text, is_data in parts:
            filled.data += ((start, start + len(text)),) * is_data
            start += len(text)
        return filled
