"""The regular expressions of `pattern` and `patternProperties`: ECMA-262's, or those of a pydantic field."""

import functools

import regex

from hf_ext.grammar import tree
from hf_ext.grammar.regexes.backtracking import Construct, Unenforceable
from hf_ext.grammar.regexes.characters import TEXT_END, TEXT_START, Dialect
from hf_ext.grammar.regexes.ecma import read_ecma
from hf_ext.grammar.regexes.python import read_python
from hf_ext.grammar.regexes.rust import read_rust
from hf_ext.grammar.tree import Chars, Choice, Concat, Look, Node, Repeat, Text

DIALECT_KEYWORD = "x-regex-engine"  # beside `pattern` or `patternProperties`, in the schemas of Python types
MAX_LENGTH = 100_000
MAX_REPEATS = 100_000  # the shortest match; Python's engine unrolls this much when it compiles
_MATCH_SECONDS = 1.0
_FEW_GROUPS = 50


class Pattern(str):
    """As a string it is the same expression for Python, whose `$`, `.` and `\\d` differ. jsonschema reads that."""

    source: str
    expression: Node
    unenforceable: str  # the reason, or nothing

    def matches(self, text: str) -> bool:
        try:
            return self.compiled.search(text, timeout=_MATCH_SECONDS) is not None
        except TimeoutError:
            raise ValueError(f"The pattern {self.source[:80]!r} backtracks too much to be checked.") from None

    @functools.cached_property
    def compiled(self) -> "regex.Pattern[str]":
        return regex.compile(str(self), cache_pattern=False)


@functools.lru_cache(maxsize=512)
def read_pattern(source: str, dialect: Dialect = "ecma-262") -> Pattern:
    """Raises `ValueError` with the reason if `source` is not a regular expression."""
    if len(source) > MAX_LENGTH:
        raise ValueError(f"it is longer than the limit of {MAX_LENGTH:,} characters")
    try:
        expression, unenforceable = _read(source, dialect)
        if _unrolled(expression) > MAX_REPEATS:
            raise ValueError(f"its repeats expand past the limit of {MAX_REPEATS:,} characters")
        pattern = Pattern(_for_python(expression))
        pattern.source, pattern.expression, pattern.unenforceable = source, expression, unenforceable
        if unenforceable or source.count("(") > _FEW_GROUPS:
            pattern.matches("")  # only compiling tells whether a back-reference has its group, and the stack has room
    except regex.error as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("its groups are nested too deeply") from None
    return pattern


def _read(source: str, dialect: Dialect) -> tuple[Node, str]:
    """The expression, and why no grammar can enforce it, if that is plain from its syntax."""
    if dialect == "rust-regex":
        return read_rust(source), ""
    read = read_ecma if dialect == "ecma-262" else read_python
    try:
        return read(source), ""
    except Unenforceable as error:
        return read(source, backtracks=True), f"it has {error}"


def _for_python(node: Node) -> str:
    if node is TEXT_START or node is TEXT_END:
        return r"\A" if node is TEXT_START else r"\Z"
    match node:
        case Chars(ranges) if ranges:
            return "[" + "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges) + "]"
        case Text(text):
            return regex.escape(text)
        case Concat(parts):
            return "".join(map(_for_python, parts))
        case Choice(parts) if parts:
            return f"(?:{'|'.join(map(_for_python, parts))})"
        case Repeat(body, least, most, lazy):
            atom = _for_python(body) if isinstance(body, Chars | Choice) else f"(?:{_for_python(body)})"
            return f"{atom}{{{least},{'' if most is None else most}}}{'?' if lazy else ''}"
        case Look(body, behind, negated):
            return f"(?{'<' if behind else ''}{'!' if negated else '='}{_for_python(body)})"
        case Construct(opener, options):
            return f"{opener}{'|'.join(map(_for_python, options))})"
    return "(?:(?!))"


def _unrolled(node: Node) -> int:
    size = sum(map(_unrolled, node.options if isinstance(node, Construct) else tree.children(node))) or 1
    return max(node.least, 1) * size if isinstance(node, Repeat) else size
