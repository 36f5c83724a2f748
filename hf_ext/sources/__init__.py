"""The text that values are quoted from: its words, its numbers, and where it mentions a value."""

from hf_ext.sources.source import Source, Stretch

__all__ = ["Source", "Stretch"]
