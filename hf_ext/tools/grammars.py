"""The grammar of a whole reply that may hold tool calls."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hf_ext.grammar import matchers, tree
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.grammar import Grammar, compiled_of
from hf_ext.grammar.schema.subschemas import Schema
from hf_ext.grammar.tree import ANY_TEXT, Both, Embedded, Name, Node, Not, Regex, Rules, Terminal, Text, concat
from hf_ext.reasoning.machine import Markers, Section
from hf_ext.reasoning.template import MARKER
from hf_ext.tools.arguments import arguments_grammar, spelled, symbols
from hf_ext.tools.call_syntax import call_syntax
from hf_ext.tools.dialect import Dialect
from hf_ext.tools.format import INDEX_PATTERN, ToolFormat, opening, openings
from hf_ext.tools.tool import Tool

_BLANK = Regex(r"[ \t\r\n]*")
_AFTER_FIRST = Name("after_first")


class AllowedCalls(NamedTuple):
    """Which calls a reply may hold."""

    tools: Mapping[str, Tool]
    required: bool
    parallel: bool
    forbidden: tuple[str, ...] = ()  # the names of tools that the model knows of but may not call


class _Signature(NamedTuple):
    """All that the grammar needs of a tool."""

    name: str
    root: Schema
    templates: tuple[str, ...]  # of its calls


class _Allowed(NamedTuple):
    """`AllowedCalls` as a key for the cache."""

    tools: tuple[_Signature, ...]
    required: bool
    parallel: bool
    forbidden: tuple[str, ...]


def tool_grammar(dialect: Dialect, choice: AllowedCalls, answer: Grammar | None, quoted: str | None = None) -> Compiled:
    """The grammar of a reply that is calls or an answer. Without `answer`, any text is one.

    With channels it describes the whole output, reasoning and headers included. Otherwise it describes the answer.
    `quoted` is the text that the tools' quotes are spans of.
    """
    signatures = []
    for tool in choice.tools.values():
        templates = tuple(call for call in dialect.format.call if "$arguments" in call or not tool.problem({}))
        signatures.append(_Signature(tool.name, tool.schema.root, templates))
    allowed = _Allowed(tuple(signatures), choice.required, choice.parallel, choice.forbidden)
    compiled = None if answer is None else compiled_of(answer)
    if quoted is None and (compiled is None or compiled.source is None):
        return _checked(dialect, allowed, compiled)
    return _built(dialect, allowed, compiled, quoted)  # with spans, a check would double the wait


@functools.lru_cache(maxsize=8)  # an agent passes the same tools at every turn
def _checked(dialect: Dialect, choice: _Allowed, answer: Compiled | None) -> Compiled:
    matchers.check(grammar := _built(dialect, choice, answer, None))
    return grammar


def _built(dialect: Dialect, choice: _Allowed, answer: Compiled | None, quoted: str | None) -> Compiled:
    calls = _Calls(dialect.format, choice, quoted)
    embedded = None if answer is None else Embedded(answer)
    if dialect.channels is None:
        rules = _answer_rules(calls, embedded)
    else:
        rules = _message_rules(calls, dialect.channels, dialect.start, embedded)
    return Compiled({**calls.rules, **rules}, calls.outlines, call_syntax(dialect, calls.arguments, answer), quoted)


def _without(texts: Iterable[str], before: Node = ANY_TEXT) -> Node:
    """The text in which none of `texts` follows `before`."""
    return Not(concat([before, tree.choice(map(Text, texts)), ANY_TEXT]))


def _optional(node: Node) -> Node:
    return tree.repeat(node, 0, 1)


class _Calls:
    """Builds the rules of the calls. `_AFTER_FIRST` derives everything that follows the first one."""

    def __init__(self, format_: ToolFormat, choice: _Allowed, quoted: str | None) -> None:
        self.format, self.choice, self._quoted = format_, choice, quoted
        self.rules: dict[str, Node] = {}
        self.outlines: dict[str, Node] = {}
        self.arguments: dict[str, Compiled] = {}  # by the tool's name
        for index, tool in enumerate(choice.tools):
            self._add_tool(tool, f"t{index}_")
        if not choice.tools:
            return
        more: Node = tree.EMPTY
        if choice.parallel and format_.separator is not None:
            each = [self.call(tool, call) for tool in choice.tools for call in tool.templates]
            more = tree.repeat(concat([self._fixed(format_.separator), tree.choice(each)]))
        end = tree.choice(map(self._fixed, format_.end))
        end_of_turn = tree.choice([tree.EMPTY, *map(self._partly, format_.end_of_turn)])
        self.rules[_AFTER_FIRST.name] = concat([more, end, end_of_turn])
        # Tells close_at_limit that closing a call is better than adding an argument.
        tails = (self._fixed(call.partition("$arguments")[2].partition("$")[0]) for call in format_.call)
        self.outlines["tails"] = concat([tree.choice(tails), tree.PROGRESS])

    def _add_tool(self, tool: _Signature, prefix: str) -> None:
        try:
            grammar = self.arguments[tool.name] = arguments_grammar(tool.root, self.format, prefix, self._quoted)
        except GrammarError as error:
            raise GrammarError(f"The tool {tool.name!r} cannot be enforced in this format. {error}") from error
        self.rules |= grammar.rules
        self.outlines |= grammar.outlines

    def _fixed(self, text: str) -> Node:
        return concat(symbols(text, {}))

    def _partly(self, text: str) -> Node:
        """`text`, which may stop after any of its markers, because the next may be the EOS token."""
        rest: Node = tree.EMPTY
        for part in reversed(list(filter(None, re.split(f"({MARKER.pattern})", text)))):
            rest = _optional(concat([spelled(part), rest]))
        return rest

    def call(self, tool: _Signature, template: str, as_json: bool = False) -> Node:
        fields = {
            "$arguments": self.arguments[tool.name].rules["start"],
            "$id": Terminal(Regex(self.format.id_pattern)),
            "$index": Terminal(Regex(INDEX_PATTERN)),
        }
        if as_json:  # the name and its quotation marks are one terminal
            return concat(symbols(template.replace("$name", tool.name), fields, as_json))
        return concat(symbols(template, fields | {"$name": spelled(tool.name)}))


def _answer_rules(calls: _Calls, answer: Node | None) -> Rules:
    format_, choice = calls.format, calls.choice
    known = openings(format_, [*calls.arguments, *choice.forbidden])
    inside = _without(opening.opener for opening in known if opening.anywhere)
    at_start = _without((opening.opener for opening in known if not opening.anywhere), _BLANK)
    text = Both((ANY_TEXT, inside, at_start))

    @functools.cache  # so that the calls which open alike share it
    def lead(blank: str, opener: str, anywhere: bool, as_json: bool) -> Node:
        if answer is None and not choice.required:
            # Text and the opener that ends it are one terminal, because the lexer never backs up.
            return Terminal(concat([text if anywhere else _BLANK, Text(opener)]))
        return concat([*(_optional(tree.literal(char)) for char in blank), spelled(opener, as_json)])

    rests: dict[Node, list[Node]] = defaultdict(list)
    for tool in choice.tools:
        for begin in format_.begin:
            for call in tool.templates:
                opener, rest, marked, anywhere = opening(format_, begin, call, tool.name)
                as_json = answer is not None and not marked
                blank = (begin + call).removesuffix((begin + call).lstrip())
                rests[lead(blank, opener, anywhere, as_json)].append(calls.call(tool, rest, as_json))
    options = [] if choice.required else [answer or _optional(Terminal(text))]
    options += [concat([first, tree.choice(others), _AFTER_FIRST]) for first, others in rests.items()]
    return {"start": tree.choice(options)}


def _message_rules(calls: _Calls, markers: Markers, start: str, answer: Node | None) -> Rules:
    """Messages of reasoning, and of text where it is free, and then either the calls or the answer's message."""

    def header(section: Section) -> Node:
        return tree.choice(spelled(text.decode()) for text, routed in markers.headers.items() if routed is section)

    choice, ends = calls.choice, [end.decode() for end in markers.end]
    message, reasoning, content = Name("message"), Name("reasoning"), Name("content")
    turn = spelled(markers.turn[0].decode())
    text = Both((ANY_TEXT, _without(ends)))
    closed = Terminal(concat([text, Text(ends[0])]))
    first = [
        calls.call(tool, begin + call)
        for tool in choice.tools
        for begin in calls.format.begin
        for call in tool.templates
    ]
    called = Name("calls") if first else tree.NOTHING
    contents = [concat([spelled(ends[0]), turn, called])]  # some templates write an empty message before calls
    if not choice.required and answer is not None:
        contents.append(concat([answer, _optional(tree.choice(map(spelled, ends)))]))
    elif not choice.required:
        last = Terminal(concat([text, tree.choice(map(Text, ends))]))
        contents = [concat([closed, turn, message]), _optional(Terminal(text)), last]
    starts = {"turn": concat([turn, message]), "header": message, "reasoning": reasoning, "content": content}
    messages = [concat([header(Section.REASONING), reasoning]), concat([header(Section.CONTENT), content]), called]
    return {
        "start": starts[start],
        "message": tree.choice(messages),
        "reasoning": concat([closed, turn, called if choice.required else message]),
        "content": tree.choice(contents),
        "calls": concat([tree.choice(first), _AFTER_FIRST]),
    }
