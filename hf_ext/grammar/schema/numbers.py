"""Regular expressions for the JSON numbers of a shape, such that each still fits once read as a float."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

from hf_ext.grammar import tree
from hf_ext.grammar.matchers import matches_nothing
from hf_ext.grammar.schema.cases import TooManyCases
from hf_ext.grammar.schema.remainders import FLOAT_DIGITS, Remainders, places_of
from hf_ext.grammar.schema.shapes import Number, Unenforced
from hf_ext.grammar.tree import Both, Directive, Name, Node, Regex, Terminal

# Digits are bounded, so that no number overflows to infinity.
_WHOLE = "(0|[1-9][0-9]{0,99})"
_ANY = rf"-?({_WHOLE}(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?|[1-9](\.[0-9]+)?[eE][+-]?([12][0-9][0-9]|30[0-7]))"
_LARGEST = 10**100 - 1
_FEW, _MAX_LISTED = 200, 5_000  # multiples that are listed by choice, and as a last resort
_ENGINE_PLACES, _ENGINE_MODULUS = 4, 700_000  # its time for a step grows with the modulus: 0.1 s at 100,000
_PLACES = 30

_NewRule = Callable[[list[list[Node]]], Name]


def _digits_between(low: str, high: str) -> str:
    """Strings of digits as long as `low` and `high`, and between them."""
    if low == high:
        return low
    if not low.strip("0") and not high.strip("9"):
        return f"[0-9]{{{len(low)}}}"
    if low[0] == high[0]:
        return low[0] + _digits_between(low[1:], high[1:])
    rest = len(low) - 1
    if not rest:
        return f"[{low}-{high}]"
    # Flat alternatives: nesting them would pass the regex parser's depth limit on long bounds.
    options = [low, high]
    options += [f"{low[:i]}[{int(low[i]) + 1}-9][0-9]{{{rest - i}}}" for i in range(1, rest + 1) if low[i] != "9"]
    options += [f"{high[:i]}[0-{int(high[i]) - 1}][0-9]{{{rest - i}}}" for i in range(1, rest + 1) if high[i] != "0"]
    if int(high[0]) - int(low[0]) > 1:
        options.append(f"[{int(low[0]) + 1}-{int(high[0]) - 1}][0-9]{{{rest}}}")
    return f"({'|'.join(options)})"


def _naturals(low: int, high: int) -> str:
    first, last = str(low), str(high)
    if len(first) == len(last):
        return _digits_between(first, last)
    options = [_digits_between(first, "9" * len(first)), _digits_between("1".ljust(len(last), "0"), last)]
    if len(last) - len(first) > 1:
        options.append(f"[1-9][0-9]{{{len(first)},{len(last) - 2}}}")
    return f"({'|'.join(options)})"


def _places_between(low: str, high: str | None) -> str:
    """One or more digits after a point, from 0.`low` to 0.`high`, or to just under 1."""
    low, options = low.rstrip("0"), []
    high = high and high.rstrip("0")
    shared = 0
    if high is not None:
        padded = low.ljust(len(high), "0")
        if low == high:
            return f"{low or 0}0*"
        shared = next(i for i, digit in enumerate(high) if padded[i] != digit)
        options.append(f"{high}0*")
        for i in range(shared + 1, len(high)):
            options.append(high[:i] + (f"([0-{int(high[i]) - 1}][0-9]*)?" if high[i] != "0" else ""))
    start = low.ljust(shared + 1, "0")
    for i, digit in enumerate(start[shared:], shared):
        top = int(high[i]) - 1 if high and i == shared else 9
        if int(digit) < top:
            options.append(f"{start[:i]}[{int(digit) + 1}-{top}][0-9]*")
    options.append(f"{start}[0-9]*")
    options += [start[:i] for i in range(max(len(low), 1), len(start))]
    return f"({'|'.join(options)})"


def _decimals(low: Decimal, high: Decimal) -> str:
    """Digits, a point and digits, for 0 <= low <= high."""
    (first, _, low_places), (last, _, high_places) = (f"{abs_:f}".partition(".") for abs_ in (low, high))
    if first == last:
        return rf"{first}\.{_places_between(low_places, high_places)}"
    options = [rf"{first}\.{_places_between(low_places, None)}", rf"{last}\.{_places_between('', high_places)}"]
    if int(last) - int(first) > 1:
        options.append(rf"{_naturals(int(first) + 1, int(last) - 1)}\.[0-9]+")
    return "|".join(options)


def _exponents(low: Decimal, high: Decimal) -> list[str]:
    """Scientific notation, for the powers of ten that lie wholly between the bounds."""
    least = max(low.adjusted() + 1, -99) if low else -99
    most = min(high.adjusted() - 1, 99) if high else -100
    spans = [("-", max(1, -most), -least), (r"\+?", max(0, least), most)]
    return [rf"[1-9](\.[0-9]+)?[eE]{sign}0?{_naturals(a, b)}" for sign, a, b in spans if a <= b]


def _integer_bounds(shape: Number) -> tuple[int, int]:
    (low, excluded), (high, included) = shape.low, shape.high
    first = -_LARGEST if low < -_LARGEST else math.floor(low) + 1 if excluded else math.ceil(low)
    last = _LARGEST if high > _LARGEST else math.floor(high) if included else math.ceil(high) - 1
    return max(first, -_LARGEST), min(last, _LARGEST)


def _float_bound(bound: float, excluded: bool, inward: float) -> Decimal:
    """The nearest float inside the bound. Rounding keeps order, so no longer decimal can round past it."""
    near = float(min(max(bound, -1e99), 1e99))
    if (excluded and near == bound) or (near < bound if inward > 0 else near > bound):
        near = math.nextafter(near, inward) if near else math.copysign(10.0**-_PLACES, inward)
    return Decimal(repr(near))


def _integers(shape: Number) -> list[str]:
    low, high = _integer_bounds(shape)
    if -low == high == _LARGEST:
        return ["0|-?[1-9][0-9]{0,99}"]
    sides = [("", max(low, 0), high), ("-", max(-high, 1), -low)]
    return [sign + _naturals(first, last) for sign, first, last in sides if first <= last]


def _floats(shape: Number, *, exponents: bool) -> list[str]:
    low, high = _float_bound(*shape.low, math.inf), _float_bound(shape.high[0], not shape.high[1], -math.inf)
    options = []
    for sign, first, last in [("", low, high), ("-", high.copy_negate(), low.copy_negate())]:
        if first <= last and (last > 0 or (last == 0 and not sign)) and shape.low[0] < 1e99 and shape.high[0] > -1e99:
            first, last = max(first, Decimal(0)).copy_abs(), last.copy_abs()
            options.append(f"{sign}({'|'.join([_decimals(first, last), *(_exponents(first, last) * exponents)])})")
    return options


def _fraction_of(step: Fraction) -> str | None:
    """Where every integer is a multiple of `step`, the multiples that have a point."""
    places = next((places for places in range(FLOAT_DIGITS) if 10**places % step.denominator == 0), None)
    if step.numerator > 1 or places is None:
        return None
    if step.denominator == 10**places:
        tails = [f"[0-9]{{1,{places}}}" if places else "0"]
    elif step.denominator <= 1000:
        tails = [f"{int(i * step * 10**places):0{places}}".rstrip("0") or "0" for i in range(step.denominator)]
    else:
        return None
    return rf"-?[0-9]{{1,{FLOAT_DIGITS - places}}}\.({'|'.join(tails)})0*"


def _engine_multiples(shape: Number, step: Fraction, new_rule: _NewRule) -> list[Node] | None:
    """Multiples by llguidance's own automaton. None if it cannot hold this step, or would take too long over it."""
    places = places_of(step)
    if places > _ENGINE_PLACES or step * 10**places > _ENGINE_MODULUS:
        return None
    reach = 10 ** (FLOAT_DIGITS - places) - 1
    low, high = (Fraction(repr(min(max(bound, -reach), reach))) for bound in (shape.low[0], shape.high[0]))
    first = low // step + 1 if shape.low[1] else -(-low // step)
    last = high // step if shape.high[1] else -(-high // step) - 1
    if first > last:
        return []
    spell = int if step.denominator == 1 else float
    schema = {
        "type": "integer" if spell is int else "number",
        "multipleOf": spell(step),
        "minimum": spell(first * step),
        "maximum": spell(last * step),
        "x-guidance": {"whitespace_flexible": False},
    }
    rule = new_rule([[Directive("json", json.dumps(schema))]])
    return [rule, tree.concat([rule, Terminal(Regex(r"\.0+"))])] if spell is int and not shape.integer else [rule]


def _by_remainder(shape: Number) -> list[Node] | None:
    """Multiples of the step that are multiples of no off-step. None if that takes too many remainders."""
    try:
        remainders = Remainders(shape.step, [off for off, _ in shape.off_steps], shape.integer)
    except TooManyCases:
        return None
    places = remainders.places
    # Any more digits might round to a multiple, unless an early one keeps the number well away from them all.
    exact = [rf"[0-9]{{{size}}}(\.[0-9]{{0,{FLOAT_DIGITS - size}}}0*)?" for size in range(1, FLOAT_DIGITS + 1)]
    exact += [rf"[0-9]{{1,7}}\.[0-9]{{{places}}}[09]{{0,{6 - places}}}[1-8][0-9]*"] * (places <= 6)
    tiny = tree.NOTHING if shape.step else Regex(rf"[1-9](\.[0-9]{{1,14}})?[eE]-0?{_naturals(places + 1, 99)}")
    bounded = _integers(shape) + ([] if shape.integer else _floats(shape, exponents=not shape.step))
    if (digits := remainders.expression()) is tree.NOTHING:
        return []
    return _spelled(bounded, tree.concat([Regex("-?"), tree.choice([Both((digits, Regex("|".join(exact)))), tiny])]))


def _listed(shape: Number, step: Fraction, count: int) -> list[Node]:
    first = Fraction(repr(shape.low[0])) // step
    steps = [(first + i) * step for i in range(count + 3)]
    values = [int(value) if value.denominator == 1 else float(value) for value in steps]
    zeros = {int: "" if shape.integer else r"(\.0+)?", float: "0*"}
    options = [f"{Decimal(repr(v)):f}".replace(".", r"\.") + zeros[type(v)] for v in values if shape.accepts(v)]
    return _spelled(options)


def number_symbols(shape: Number, new_rule: _NewRule, unenforced: list[Unenforced]) -> list[Node]:
    """Symbols that together spell the numbers of `shape`."""
    step = shape.step
    width = (float(shape.high[0]) - float(shape.low[0])) / step if step else math.inf
    if step and width <= _FEW and (step != 1 or shape.off_steps):
        return _listed(shape, step, int(width))
    fraction = step and _fraction_of(step)
    by_engine = not (fraction or shape.off_steps or shape.quote)  # which makes a rule, where a quote needs terminals
    if step and by_engine and (symbols := _engine_multiples(shape, step, new_rule)) is not None:
        return symbols
    if shape.off_steps or (step and not fraction):
        if (symbols := _by_remainder(shape)) is not None:
            return symbols
        if step and width <= _MAX_LISTED:
            return _listed(shape, step, int(width))
        reason = "its value has too many digits for so wide a range. Set a minimum and a maximum closer together"
        unenforced += [Unenforced(where, reason) for _, where in shape.off_steps or [(step, shape.step_where)]]
        whole = Fraction(1) if shape.integer else None
        return number_symbols(
            replace(shape, off_steps=(), step=step if shape.off_steps else whole), new_rule, unenforced
        )
    if shape.integer:
        return _spelled(_integers(shape))
    if fraction:
        return _spelled(_integers(shape)) + _spelled(_floats(shape, exponents=False), Regex(fraction))
    if (shape.low, shape.high) == (Number.low, Number.high):
        return _spelled([_ANY])
    return _spelled(_integers(shape) + _floats(shape, exponents=True))


def _spelled(options: list[str], spelling: Node | None = None) -> list[Node]:
    """A terminal for the numbers that match one of `options`, and `spelling` too, if there are any."""
    if not options:
        return []
    if spelling is None:
        return [Terminal(Regex("|".join(options)))]
    body = Both((Regex("|".join(options)), spelling))
    return [] if matches_nothing(body) else [Terminal(body)]
