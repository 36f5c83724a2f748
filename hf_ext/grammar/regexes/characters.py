"""Sets of characters and the assertions of regular expressions, as every dialect needs them."""

import functools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Literal

import regex
from pydantic_core import SchemaError, SchemaValidator, core_schema

from hf_ext.grammar.ranges import Ranges, merge
from hf_ext.grammar.tree import ANY, Look, Node, Text, chars, choice, concat, repeat

Dialect = Literal["ecma-262", "rust-regex", "python-re"]

NOT_NEWLINE = chars([(10, 10)], negated=True)
TEXT_START = Look(ANY, behind=True, negated=True)
TEXT_END = Look(ANY, behind=False, negated=True)
LINE_START = Look(NOT_NEWLINE, behind=True, negated=True)
LINE_END = Look(NOT_NEWLINE, behind=False, negated=True)
LAST_LINE_END = Look(concat([repeat(Text("\n"), 0, 1), TEXT_END]), behind=False, negated=False)


def word_boundary(word: Ranges, negated: bool) -> Node:
    letter = chars(word)
    return choice(
        concat([Look(letter, behind=True, negated=starts), Look(letter, behind=False, negated=starts == negated)])
        for starts in (False, True)
    )


@functools.cache
def _every_character() -> str:
    """Each at the index of its code point."""
    return "".join(map(chr, range(sys.maxunicode + 1)))


@functools.lru_cache(maxsize=256)
def class_ranges(source: str, dialect: Dialect) -> Ranges:
    """The characters of a class such as `\\w`. An engine is asked, since each knows its own version of Unicode."""
    try:
        if dialect == "rust-regex":
            return merge(_rust_ranges(source))
        runs = (re if dialect == "python-re" else regex).finditer(f"{source}+", _every_character())
    except (regex.error, SchemaError) as error:
        raise ValueError(f"{source} is no class of characters") from error
    return tuple((run.start(), run.end() - 1) for run in runs)


def _rust_ranges(source: str) -> Iterator[tuple[int, int]]:
    """pydantic's Rust only says whether a text matches, so halve each range until all of it does or none."""
    takes_all, takes_any = (
        SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
        for pattern in (f"^{source}*$", source)
    )
    pending = [(low, high + 1) for low, high in ANY.ranges]
    while pending:
        low, end = pending.pop()
        if takes_all(text := _every_character()[low:end]):
            yield low, end - 1
        elif takes_any(text):
            pending += [((low + end) // 2, end), (low, (low + end) // 2)]


@functools.cache
def _cased() -> str:
    return "".join(char for char in map(chr, range(0x20000)) if char.lower() != char or char.upper() != char)


def either_case(ranges: Iterable[tuple[int, int]], flags: int = 0) -> Ranges:
    """With the characters that match these when case is ignored, under the `flags` of `re`."""
    return _either_case(merge(ranges), flags)


@functools.lru_cache(maxsize=1024)
def _either_case(ranges: Ranges, flags: int) -> Ranges:
    members = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
    others = re.findall(f"[{members}]", _cased(), flags | re.IGNORECASE) if members else []
    return merge([*ranges, *((ord(other), ord(other)) for other in others)])
