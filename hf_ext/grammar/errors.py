"""The one exception of this package."""


class GrammarError(ValueError):
    """A grammar is invalid, cannot be enforced, or was broken during generation."""
