"""Expressions for the strings of a shape.

Constrained strings have one spelling, that of `json.dumps(ensure_ascii=False)`. Otherwise an escape such as
\\u0061 would slip past a pattern or repeat a declared key.

A pattern first becomes an expression over plain characters. Then each class of them is rewritten with the escapes
that the string's quotes need.
"""

import functools
import math
from dataclasses import replace

from hf_ext.grammar import tree
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.matchers import matches_nothing
from hf_ext.grammar.ranges import Ranges, contains, without
from hf_ext.grammar.schema import formats
from hf_ext.grammar.schema.patterns import Pattern, read_pattern
from hf_ext.grammar.schema.searching import Unsupported, containing, containing_none
from hf_ext.grammar.schema.shapes import Match, String, Unenforced
from hf_ext.grammar.style import JSON_QUOTES, Quotes
from hf_ext.grammar.tree import ANY, Both, Chars, Node, Not, Regex, Text

_JSON_CHAR = Regex(r'[^"\\\x00-\x1F]|\\(["\\bfnrt]|u00(0[0-7bef]|1[0-9a-f]))')
_HEX = "[0-9a-fA-F]"
_ANY_ESCAPE = (
    r'(["\\/bfnrt]|'
    rf"u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)


def string_body(
    shape: String, unenforced: list[Unenforced], quotes: Quotes = JSON_QUOTES, within: Node | None = None
) -> Node | None:
    """The strings with their quotes, or None if none fits. The text between the quotes must match `within` too."""
    if not shape.matches and not shape.excluded and within is None:
        return quotes.enclose(tree.repeat(_any_character(quotes), shape.least, shape.most))
    if not shape.matches and within is None and quotes == JSON_QUOTES and shape.most:
        # Only with the exclusion outermost does llguidance see that whole slices of the vocabulary fit.
        excluded = tree.choice(Text(str(quotes.spell(text))) for text in sorted(shape.excluded))
        return Both((quotes.enclose(tree.repeat(_JSON_CHAR, shape.least, shape.most)), Not(excluded)))
    parts, banned = [], []
    for match in shape.matches:
        try:
            searched = containing(pattern := _pattern_of(match))
        except Unsupported as error:
            unenforced.append(Unenforced(match.where, str(error)))
            continue
        if match.fits:
            parts.append(_escaped(searched, quotes))
        else:
            banned.append(pattern)
    if shape.least or shape.most < math.inf or not parts:
        parts.insert(0, tree.repeat(_escaped_class(ANY.ranges, quotes), shape.least, shape.most))
    if banned:
        parts.append(_escaped(containing_none(banned), quotes))
    if shape.excluded:
        parts.append(Not(tree.choice(Text(quotes.escape(text)) for text in sorted(shape.excluded))))
    body = quotes.enclose(tree.both(parts))
    narrowed = body if within is None else quotes.enclose(Both((within, *parts)))
    if not shape.matches and shape.most > 0:
        return narrowed
    # One standard format alone is known to be fine, and checking takes as long as compiling.
    if len(parts) == len(shape.matches) == 1 and not isinstance(shape.matches[0].test, Pattern):
        return narrowed
    try:
        return None if matches_nothing(body) else narrowed
    except GrammarError as error:
        reason = f"it is too complex for the engine ({str(error)[:120]})"
        unenforced += [Unenforced(match.where, reason) for match in shape.matches]
        return string_body(replace(shape, matches=()), unenforced, quotes, within)


def _pattern_of(match: Match) -> Pattern:
    if isinstance(match.test, Pattern):
        return match.test
    if match.test not in formats.PATTERNS and not match.fits:
        raise Unsupported(f"no regular expression describes what is not of the format {match.test!r}")
    return read_pattern(formats.WRITTEN[match.test])


@functools.cache
def _any_character(quotes: Quotes) -> Node:
    """One character in any of its spellings."""
    if quotes.escapes == "python":
        return Regex(rf"""[^{quotes.closer}\\]|\\('|x{_HEX}{{2}})|\\{_ANY_ESCAPE}""")
    return Regex(rf'[^"\\\x00-\x1F]|\\{_ANY_ESCAPE}') if quotes.escapes == "json" else ANY


@functools.lru_cache(maxsize=256)
def _escaped(expression: Node, quotes: Quotes) -> Node:
    def escaped(node: Node) -> Node:
        if isinstance(node, Text):
            return tree.text(quotes.escape(node.text))
        return _escaped_class(node.ranges, quotes) if isinstance(node, Chars) else node

    return tree.rebuild(expression, escaped)


@functools.lru_cache(maxsize=1024)
def _escaped_class(ranges: Ranges, quotes: Quotes) -> Node:
    """The characters of a class, as they are written between `quotes`."""
    if ranges == ANY.ranges and quotes == JSON_QUOTES:
        return _JSON_CHAR
    special = () if quotes.escapes == "none" else (*range(32), ord(quotes.closer), ord("\\"))
    escapes = [Text(quotes.escape(chr(code))) for code in special if contains(ranges, code)]
    return tree.choice([tree.chars(without(ranges, [(code, code) for code in special])), *escapes])
