"""Read a pattern of Python's `re`, with that module's own parser."""

import importlib
import re
import warnings
from collections.abc import Iterable
from typing import Any

from hf_ext.grammar.ranges import Ranges, invert
from hf_ext.grammar.regexes import characters
from hf_ext.grammar.regexes.backtracking import Construct, Unenforceable, back_reference, capture, conditional
from hf_ext.grammar.tree import ANY, NOTHING, Chars, Look, Node, chars, choice, concat, repeat

_PARSER = importlib.import_module("re._parser")
_BACKTRACKS = 1 << 30  # a flag of our own, beside those of `re`
_CLASSES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_REFUSED = {
    "GROUPREF": "a back-reference, which no grammar can enforce. Write out each case, as in '[^']*'|\"[^\"]*\"",
    "GROUPREF_EXISTS": "a conditional group, (?(1)...). Write out both cases as alternatives",
    "ATOMIC_GROUP": "an atomic group, (?>...). Use a plain group, (?:...)",
    "POSSESSIVE_REPEAT": "a possessive repeat of a group, as in (...)*+. Leave out the last +",
}


def read_python(pattern: str, backtracks: bool = False) -> Node:
    """Raises `ValueError` with the reason. With `backtracks`, what no grammar can enforce is kept, and not refused."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of what [[a] may mean one day
            parsed = _PARSER.parse(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(str(error)) from None
    return _sequence(parsed, parsed.state.flags | (_BACKTRACKS if backtracks else 0))


def _sequence(items: Iterable[tuple[Any, Any]], flags: int) -> Node:
    return concat([_item(operator.name, value, flags) for operator, value in items])


def _item(operator: str, value: Any, flags: int) -> Node:
    match operator:
        case "LITERAL" | "NOT_LITERAL":
            return chars(_cased([(value, value)], flags), negated=operator == "NOT_LITERAL")
        case "ANY":
            return ANY if flags & re.DOTALL else characters.NOT_NEWLINE
        case "IN":
            return _class([(kind.name, member) for kind, member in value], flags)
        case "BRANCH":
            return choice([_sequence(option, flags) for option in value[1]])
        case "SUBPATTERN":
            number, added, removed, items = value
            body = _sequence(items, (flags | added) & ~removed & ~(re.ASCII if added & re.UNICODE else 0))
            return capture(number, body) if number and flags & _BACKTRACKS else body
        case "MAX_REPEAT" | "MIN_REPEAT":
            return repeat(_sequence(value[2], flags), value[0], value[1], lazy=operator == "MIN_REPEAT")
        case "POSSESSIVE_REPEAT" if isinstance(body := _sequence(value[2], flags), Chars):
            stopped = concat([repeat(body, value[0], value[1]), Look(body, behind=False, negated=True)])
            return stopped if value[1] == _PARSER.MAXREPEAT else choice([repeat(body, value[1], value[1]), stopped])
        case "ASSERT" | "ASSERT_NOT":
            return Look(_sequence(value[1], flags), behind=value[0] < 0, negated=operator == "ASSERT_NOT")
        case "AT":
            return _assertion(value.name, flags)
        case "FAILURE":
            return NOTHING
    if operator not in _REFUSED or not flags & _BACKTRACKS:
        raise Unenforceable(_REFUSED.get(operator, operator))
    return _construct(operator, value, flags)


def _construct(operator: str, value: Any, flags: int) -> Node:
    match operator:
        case "GROUPREF":
            return Construct("(?i:" if flags & re.IGNORECASE else "(?:", (back_reference(value),))
        case "GROUPREF_EXISTS":
            return conditional(value[0], _sequence(value[1], flags), _sequence(value[2] or (), flags))
        case "ATOMIC_GROUP":
            return Construct("(?>", (_sequence(value, flags),))
    return Construct("(?>", (_item("MAX_REPEAT", value, flags),))


def _cased(ranges: list[tuple[int, int]], flags: int) -> Ranges:
    return characters.either_case(ranges, flags & re.ASCII) if flags & re.IGNORECASE else tuple(ranges)


def _category(name: str, flags: int) -> Ranges:
    source = _CLASSES[name.rpartition("_")[2]]
    ranges = characters.class_ranges(f"(?a:{source})" if flags & re.ASCII else source, "python-re")
    return invert(ranges) if "_NOT_" in name else ranges


def _class(members: list[tuple[str, Any]], flags: int) -> Chars:
    listed = [value if kind == "RANGE" else (value, value) for kind, value in members if kind in ("RANGE", "LITERAL")]
    named = [span for kind, value in members if kind == "CATEGORY" for span in _category(value.name, flags)]
    return chars([*_cased(listed, flags), *named], negated=members[0][0] == "NEGATE")


def _assertion(name: str, flags: int) -> Node:
    match name:
        case "AT_BEGINNING" if flags & re.MULTILINE:
            return characters.LINE_START
        case "AT_BEGINNING" | "AT_BEGINNING_STRING":
            return characters.TEXT_START
        case "AT_END":
            return characters.LINE_END if flags & re.MULTILINE else characters.LAST_LINE_END
        case "AT_END_STRING":
            return characters.TEXT_END
    boundary = characters.word_boundary(_category("WORD", flags), negated=name == "AT_NON_BOUNDARY")
    if name == "AT_NON_BOUNDARY" and not re.match(r"\B", ""):  # before Python 3.14
        return concat([boundary, choice(Look(ANY, behind, negated=False) for behind in (False, True))])
    return boundary
