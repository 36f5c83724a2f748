"""Find the numbers of a text, as people write them: `RM 1,234.50`, `1.234,50 €`, `1 234`, `(12.00)`, `5-`."""

import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import regex

_MAX_DIGITS = 40
_RUN = regex.compile(r"(?:(?<![\w.,])\.)?\d+(?:(?:[.,/:٫٬．-]|['’，\u00a0\u202f\u2009](?=\d{3}(?!\d)))\d+)*+")
_SPACED = regex.compile(r"(?<![\d.,/:-])[1-9]\d{0,2}(?: \d{3})+(?:[.,]\d+)?(?![.,/:-]?\d)")
_EXPONENT = regex.compile(r"(?:e[+-]?|E[+-])\d{1,2}(?!\w)")
_MARKS = str.maketrans(
    {"٫": ".", "．": ".", "，": "'", "٬": "'", "’": "'", "\u00a0": "'", "\u202f": "'", "\u2009": "'", " ": "'"}
)
_GROUPED = r"(?:[1-9]\d{{0,2}}(?:[{0}']\d{{3}})+|[1-9]\d?(?:[{0}]\d\d)+[{0}]\d{{3}}|\d*)"  # the second is India's
_FORMS = {point: regex.compile(rf"({_GROUPED.format(other)})(?:\{point}(\d+))?") for point, other in (".,", ",.")}

_CURRENCY = r"(?:(?:[A-Z]{0,3}\p{Sc}|[A-Z]{2,3}) ?)"
_REACH = 12  # characters on each side that can hold a sign, a bracket and a currency
_GLUED = r"\b(?:RM|R[sp]?|kr|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|AUD|CAD|SGD|MYR|HKD|SEK|NOK|DKK|PLN|BRL|ZAR)"  # as in RM12
_MINUS_BEFORE = regex.compile(rf"(?:(?<![\p{{LC}}\d%)-])[-−–]|(?<={_GLUED})-){_CURRENCY}?\Z")
_MINUS_AFTER = regex.compile(r"-(?!\S)")
_OPENS, _CLOSES = regex.compile(rf"\({_CURRENCY}?\Z"), regex.compile(rf" ?{_CURRENCY}?\)")
_CODE_BEFORE, _CODE_AFTER = (
    regex.compile(rf"(?:\p{{LC}}[-/]|\p{{Lu}}(?<!{_GLUED}|\bX))\Z"),
    regex.compile(r"[-/]\p{Lu}(?!\p{L})"),
)
_EURO_AFTER = regex.compile(r"\s?(?:€|EUR)")


class Numeral(NamedTuple):
    """`readings` has what it may mean, the likeliest first."""

    start: int
    end: int
    readings: tuple[Decimal, ...]


def find_numerals(text: str) -> list[Numeral]:
    """Dates, times and codes hold none. Where plain spaces may group digits, the parts count as well as the whole."""
    runs = [*_runs(text), *(found.span() for found in _SPACED.finditer(text))]
    meanings = [_meanings(text[start:end]) for start, end in runs]
    # "1.234" is ambiguous, so the text's other numbers vote on which mark is the decimal one.
    votes = [next(iter(found)) for found in meanings if len(found) == 1]
    lead = votes.count(",") - votes.count(".")
    numerals = []
    for (start, end), found in zip(runs, meanings, strict=True):
        before, after = text[max(0, start - _REACH) : start], text[end : end + _REACH]
        comma_first = lead > 0 or (lead == 0 and _EURO_AFTER.match(after) and "." in text[start:end])
        values = list(dict.fromkeys(found[point] for point in (",." if comma_first else ".,") if point in found))
        if values and (exponent := _EXPONENT.match(after)):
            values, end = [value.scaleb(int(exponent[0][1:])) for value in values], end + exponent.end()
        values = [
            value for value in values if Decimal(repr(json_number(value))) == value
        ]  # JSON would round the others
        if values and (numeral := _signed(Numeral(start, end, tuple(values)), before, after)):
            numerals.append(numeral)
    return sorted(numerals)


def _runs(text: str) -> Iterator[tuple[int, int]]:
    """A range has two numbers, and so has each comma of a list such as 2018,2019,2020."""
    exponent_end = 0
    for run in _RUN.finditer(text):
        if run.start() < exponent_end or "/" in run[0] or ":" in run[0] or run[0].count("-") > 1:
            continue
        exponent_end = exponent.end() if (exponent := _EXPONENT.match(text, run.end())) else 0
        for part in regex.finditer("[^-]+", run[0]):
            start = run.start() + part.start()
            is_list = not _meanings(part[0]) or regex.fullmatch(r"\d{4},\d{4}|\d\d?,(19|20)\d\d", part[0])
            for item in regex.finditer("[^,]+" if is_list else ".+", part[0]):
                yield start + item.start(), start + item.end()


def _meanings(written: str) -> dict[str, Decimal]:
    """Its value under each decimal mark that makes it well formed."""
    if len(written) > _MAX_DIGITS:
        return {}
    plain = "".join(str(unicodedata.digit(char, char)) for char in written.translate(_MARKS))
    forms = {point: form.fullmatch(plain) for point, form in _FORMS.items()}
    return {point: Decimal(f"{regex.sub(r'[^0-9]', '', m[1]) or 0}.{m[2] or ''}") for point, m in forms.items() if m}


def _signed(numeral: Numeral, before: str, after: str) -> Numeral | None:
    """None for a part of a code. Brackets and a trailing minus are an accountant's signs, or may be punctuation."""
    start, end, values = numeral
    negated = tuple(value.copy_negate() if value else value for value in values)
    is_amount = values[0].as_tuple().exponent == -2
    if minus := _MINUS_BEFORE.search(before):
        return Numeral(start - len(minus[0]), end, negated)
    if not is_amount and (_CODE_BEFORE.search(before) or _CODE_AFTER.match(after)):
        return None
    if (opener := _OPENS.search(before)) and (closer := _CLOSES.match(after)):
        if is_amount or len(opener[0] + closer[0]) > 2 or len(values) > 1:
            return Numeral(start - len(opener[0]), end + len(closer[0]), negated + values)
        return Numeral(start, end, values + negated)
    if (is_amount or len(values) > 1 or values[0] >= 10**4) and _MINUS_AFTER.match(after):
        return Numeral(start, end + 1, negated + values)
    return numeral


def json_number(value: Decimal) -> int | float:
    return int(value) if value == value.to_integral_value() else float(value)
