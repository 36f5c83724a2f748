"""Enforce what no context-free grammar can: that keys, and the items of a set, do not repeat.

`cursors` read a value as it is written, and remember its keys and items where the grammar's `positions` ask for that.
`calls` finds the values in a reply that may hold tool calls. `matcher` puts a cursor beside llguidance's matcher,
`lookahead` finds the dead ends, and `masks` works out which tokens must be taken from that matcher's mask.
"""

from hf_ext.grammar.tracking.matcher import Matcher, TrackedMatcher, engine_of, start_matcher

__all__ = ["Matcher", "TrackedMatcher", "engine_of", "start_matcher"]
