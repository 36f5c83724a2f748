"""Strings that must be spans of a source text, and numbers that must stand in it.

A schema is translated once, with a `Slot` for each. The slots are filled when the grammar is given a source.
"""

import enum
import functools
import json
import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Annotated, Any, NamedTuple, TypeVar

from hf_ext.grammar import matchers, tree
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema.shapes import Number, String
from hf_ext.grammar.schema.strings import string_body
from hf_ext.grammar.style import BARE_KEY, Quotes
from hf_ext.grammar.tree import Both, Directive, Node, Regex, Slot
from hf_ext.sources import Source
from hf_ext.sources.numerals import find_numerals
from hf_ext.sources.words import chunks
from hf_ext.wording import Term, Wording

MAX_SOURCE = 500_000  # characters

_T = TypeVar("_T")


class _Spacing(enum.Enum):
    """How a model may write a span's whitespace, besides as it stands. The value must fit its schema both ways."""

    COLLAPSED = r"\s+"  # a space for each run
    KEPT_LENGTH = r"\s"
    EXACT = "(?!)"  # under a pattern, which also says better than we can which part of a date or a code is wanted


class _QuoteMarker:
    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Callable[[Any], Any]) -> dict[str, Any]:
        schema = handler(core_schema)
        if core_schema["type"] == "decimal" and "type" not in schema:  # which may otherwise be written as a string
            schema = schema["anyOf"][0]
        return {**schema, "x-quote": True}

    def __repr__(self) -> str:
        return "Quote"


QUOTE_MARKER = _QuoteMarker()
Quote = Annotated[str, QUOTE_MARKER]
Quote.__doc__ = """A string field that can only be a span of the source, in whole words.

In a JSON schema, write `"x-quote": true`.

Example:
    >>> from pydantic import BaseModel, Field
    >>> from hf_ext import Quote, generate
    >>> class Order(BaseModel):
    ...     customer: Quote = Field(max_length=20)
    >>> text = "Ana Lima ordered 3 lamps."
    >>> [result] = generate(model, tokenizer, [{"role": "user", "content": text}], grammar=Order)
    >>> start, end = result.quotes["/customer"]
    >>> text[start:end] == result.parsed.customer
    True
"""
Quoted = Annotated[_T, QUOTE_MARKER]
Quoted.__doc__ = """`Quoted[float]`, `Quoted[int]` or `Quoted[Decimal]`: a number that the source has, however written.

In a JSON schema, write `"x-quote": true` on a number or an integer.

Example:
    >>> from hf_ext import Quoted, generate
    >>> chat = [{"role": "user", "content": "Gesamt: 1.234,50 €"}]
    >>> [result] = generate(model, tokenizer, chat, grammar=Quoted[float])
    >>> result.parsed, result.quotes
    (1234.5, {'': (8, 16)})
"""


class QuoteTerminal(NamedTuple):
    shape: String | Number
    quotes: Quotes
    distinct: int = 1  # how many different spans are needed


def span_slot(shape: String, quotes: Quotes) -> Slot:
    if shape.matches or shape.excluded:
        spacing = _Spacing.EXACT
    else:
        spacing = _Spacing.KEPT_LENGTH if shape.most < math.inf else _Spacing.COLLAPSED
    escaping = BARE_KEY if quotes.escapes == "none" else Quotes(quotes.closer, quotes.closer, quotes.escapes)
    return _span_slot(escaping, spacing)


@functools.cache
def _span_slot(escaping: Quotes, spacing: _Spacing) -> Slot:
    """All the quotes that are written alike share one automaton, which is slow to build."""
    return Slot(functools.partial(_spans, quotes=escaping, spacing=spacing))


def check_source(source: object) -> str:
    if not isinstance(source, str):
        raise TypeError(f"The source of quotes must be a string, got {type(source).__name__}.")
    if not source:
        raise GrammarError(
            Wording(
                "There is nothing to quote: the source is empty. It is the last user message or the raw prompt, ",
                Term("unless Grammar.json(..., source=) gives one.", "unless --quote-column gives one."),
            )
        )
    if len(source) > MAX_SOURCE:
        raise GrammarError(f"The source of quotes is longer than the limit of {MAX_SOURCE:,} characters. Split it.")
    if half := re.search("[\ud800-\udfff]", source):
        raise GrammarError(f"The source of quotes holds half a surrogate pair at {half.start()}. Remove it.")
    return source


def _spans(source: str, quotes: Quotes, spacing: _Spacing) -> Node:
    automata = []
    for text in dict.fromkeys([source, re.sub(spacing.value, " ", source)]):
        parts = chunks(text, split_codes=spacing is _Spacing.EXACT)
        escaped = {part: quotes.escape(part) for part in set(parts)}
        automata.append(Directive("regex", json.dumps({"substring_chunks": [escaped[part] for part in parts]})))
    visible, anything = r"[^\s\x1c-\x1f]", "(?s:.)"
    if quotes.escapes != "none":
        visible, anything = r'([^\s\\]|\\["\x27\\b]|\\u00(0[^b]|1[^c-f]))', r"([^\\]|\\.)"
    return Both((tree.choice(automata), Regex(f"{visible}({anything}*{visible})?")))


def _numbers(source: str) -> Node:
    """Each may end in zeros, up to two places or as many as the source gives it."""
    spellings = set()
    for value in {str(value): value for numeral in find_numerals(source) for value in numeral.readings}.values():
        whole, _, places = f"{value:f}".partition(".")
        zeros = max(2, len(places)) - len(kept := places.rstrip("0"))
        spellings.add(rf"{whole}\.{kept}0{{0,{zeros}}}" if kept else rf"{whole}(\.0{{1,{zeros}}})?")
    return Regex("|".join(sorted(spellings))) if spellings else tree.NOTHING


NUMERAL = Slot(_numbers)


def unquotable(terminals: Iterable[QuoteTerminal], text: str) -> frozenset[QuoteTerminal]:
    """The terminals that no span of `text` fits. Left in a grammar, each would be a dead end."""
    source = Source(text)
    return frozenset(terminal for terminal in terminals if not _has_span(terminal, source))


def _has_span(terminal: QuoteTerminal, source: Source) -> bool:
    shape, quotes, distinct = terminal
    if isinstance(shape, Number):
        return sum(map(shape.accepts, source.numbers)) >= distinct
    if len(source.text.strip()) < shape.least:
        return False
    if distinct == 1 and shape.accepts(first := chunks(source.text.strip()[:1000])[0]) and quotes.spell(first):
        return True
    body = string_body(shape, [], quotes, span_slot(shape, quotes)) or tree.NOTHING
    try:
        if distinct > 1:
            return matchers.few_texts(body, distinct, source.text) is None
        return not matchers.matches_nothing(body, source.text)
    except GrammarError as error:
        raise GrammarError(
            f"The quote at {shape.quote} is too complex to search this source for ({error}). Simplify its pattern."
        ) from None


def no_span_error(terminals: Collection[QuoteTerminal], source: str) -> GrammarError:
    places = ", ".join(sorted({terminal.shape.quote.removesuffix("/x-quote") for terminal in terminals}))
    if (distinct := min(terminal.distinct for terminal in terminals)) > 1:
        return GrammarError(
            f"The source has fewer than {distinct} different spans that fit the quotes at {places}. Lower minItems."
        )
    return GrammarError(
        f"No span of the source, which has {len(source):,} characters, fits the quote at {places}. "
        "Loosen its bounds or its pattern, or make it optional."
    )
