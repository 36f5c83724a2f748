"""The tokens that a grammar forces, cut so that they never end inside a marker token.

Where two markers may come next and their texts begin alike, that beginning is forced text. llguidance gives up only
the last few tokens of it for a longer token's sake, so it would spell the rest in plain tokens and rule out both.
"""

from collections import defaultdict
from typing import NamedTuple

from hf_ext.grammar.tracking import Matcher
from hf_ext.tokens import Vocabulary


class Forced(NamedTuple):
    """At most one of the two is not empty."""

    tokens: list[int]
    markers: list[int]  # those that may come next, although llguidance's mask leaves them out


_NOTHING_FORCED = Forced([], [])


def _markers_by_prefix(vocabulary: Vocabulary) -> dict[bytes, list[int]]:
    """The added tokens that are text to a grammar, under each of their proper prefixes."""
    markers = defaultdict(list)
    for token in sorted((vocabulary.added - vocabulary.special) | vocabulary.tool_markers):
        for size in range(1, len(vocabulary[token])):
            markers[vocabulary[token][:size]].append(token)
    return dict(markers)


def forced_tokens(matcher: Matcher, vocabulary: Vocabulary) -> Forced:
    if not (tokens := matcher.compute_ff_tokens()):
        return _NOTHING_FORCED
    if not (by_prefix := vocabulary.derived(_markers_by_prefix)):
        return Forced(tokens, [])
    text = vocabulary.join(tokens)
    for start in range(max(0, len(text) - vocabulary.derived(_longest_prefix)), len(text)):
        if candidates := by_prefix.get(text[start:]):
            before = _up_to(tokens, start, vocabulary)
            if markers := [token for token in candidates if matcher.validate_tokens([*before, token]) > len(before)]:
                return Forced(before, [] if before else markers)
    return Forced(tokens, [])


def _longest_prefix(vocabulary: Vocabulary) -> int:
    return max(map(len, vocabulary.derived(_markers_by_prefix)))


def _up_to(tokens: list[int], size: int, vocabulary: Vocabulary) -> list[int]:
    """Tokens for the first `size` bytes of `tokens`. One that straddles that point is spelled anew."""
    for count, token in enumerate(tokens):
        if len(vocabulary[token]) > size:
            return tokens[:count] + vocabulary.spell(vocabulary[token][:size])
        size -= len(vocabulary[token])
    return tokens
