"""Turn Lark's statements into plain rules: imports, templates, terminals and attributes."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from hf_ext.grammar import tree
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.limits import limit_chain
from hf_ext.grammar.notations import patterns
from hf_ext.grammar.notations.lark import Definition, Document, Nested, is_terminal
from hf_ext.grammar.tree import (
    Choice,
    Condition,
    Controlled,
    Directive,
    Embedded,
    Name,
    Node,
    Regex,
    Terminal,
    Text,
    Token,
)

_EXPONENT = r"[eE][+-]?[0-9]+"
_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"({_DECIMAL}({_EXPONENT})?|[0-9]+{_EXPONENT})"
_LIBRARY = {
    "common.DIGIT": "[0-9]",
    "common.HEXDIGIT": "[0-9a-fA-F]",
    "common.INT": "[0-9]+",
    "common.SIGNED_INT": "[+-]?[0-9]+",
    "common.DECIMAL": _DECIMAL,
    "common._EXP": _EXPONENT,
    "common.FLOAT": _FLOAT,
    "common.SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "common.NUMBER": f"{_FLOAT}|[0-9]+",
    "common.SIGNED_NUMBER": f"[+-]?({_FLOAT}|[0-9]+)",
    "common._STRING_INNER": ".*?",
    "common._STRING_ESC_INNER": r".*?(?<!\\)(\\\\)*?",
    "common.ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "common.LCASE_LETTER": "[a-z]",
    "common.UCASE_LETTER": "[A-Z]",
    "common.LETTER": "[a-zA-Z]",
    "common.WORD": "[a-zA-Z]+",
    "common.CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "common.WS_INLINE": r"[ \t]+",
    "common.WS": r"[ \t\f\r\n]+",
    "common.CR": r"\r",
    "common.LF": r"\n",
    "common.NEWLINE": r"(\r?\n)+",
    "common.SH_COMMENT": "#.*",
    "common.CPP_COMMENT": "//.*",
    "common.C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "common.SQL_COMMENT": "--.*",
    "unicode.WS_INLINE": r"[ \t\xa0]+",
    "unicode.WS": r"[ \t\xa0\f\r\n]+",
}
_MAX_INSTANCES = 2000  # of templates


def _fail(problem: str) -> NoReturn:
    raise GrammarError(f"The grammar does not compile: {problem}.")


def label_of(leaf: Node) -> str:
    """What an error message calls it."""
    match leaf:
        case Text():
            return json.dumps(leaf.text[:40])
        case Regex():
            return f"/{leaf.source[:40]}/"
        case Terminal():
            return leaf.label
        case Token():
            return leaf.reference
        case Directive():
            return f"%{leaf.kind}"
        case Nested() | Embedded():
            return "%lark"
    return "%if" if isinstance(leaf, Condition) else ""


def _needs_a_rule(node: Node) -> bool:
    return isinstance(node, Token | Condition | Nested) or (isinstance(node, Directive) and node.kind == "json")


def _names(body: Node) -> list[str]:
    uses = [node for node in tree.walk(body) if isinstance(node, Name)]
    return [name for use in uses for name in (use.name, *(n for part in use.arguments for n in _names(part)))]


class Linked:
    """A Lark grammar's meaning.

    Attributes:
        rules: Their leaves are terminals, controlled rules and what is native to llguidance.
        ignored: The terminals of `%ignore`.
        options: The JSON of the `%llguidance` lines.
        ignore_once: Whether they allow only one ignored terminal in each place.
    """

    def __init__(self, document: Document, translate: Callable[[Document], Compiled]) -> None:
        """`translate` is for a nested `%lark`."""
        self._translate, self._declared = translate, document.declared
        self.options = tuple(document.options)
        values = [value for value in map(json.loads, document.options) if isinstance(value, dict)]
        self.ignore_once = bool({key: value[key] for value in values for key in value}.get("ignore_once"))
        self._definitions = _merged(document)
        if "start" not in self._definitions:
            _fail("it has no rule named start, where the text begins")
        self._expressions: dict[str, Node | None] = {}  # of the named terminals; None while one is being read
        self._terminals: dict[object, Node] = {}
        self._instances: dict[tuple[object, ...], str] = {}
        self._pending: list[tuple[str, Definition, dict[str, Node]]] = []
        graph = {name: _names(definition.body) for name, definition in self._definitions.items()}
        for name in filter(is_terminal, limit_chain(graph)):  # innermost first, which keeps recursion shallow
            self._named_expression(name)
        self.rules: dict[str, Node] = {"start": self._reference(Name("start"), {})}
        for name, definition, arguments in self._pending:
            self.rules[name] = self._rule(definition, arguments)
        ignored = [self._terminal(body, "%ignore") for body in document.ignored]
        self.ignored = tuple(replace(each) for each in ignored if isinstance(each, Terminal))

    def _definition(self, name: str) -> Definition:
        if name in self._declared:
            _fail(f"{name} is only declared, for a custom lexer to supply. Define it as a string or a regex")
        return self._definitions.get(name) or _fail(f"{name} is used but not defined")

    def _named_expression(self, name: str) -> Node:
        if name not in self._expressions:
            self._expressions[name] = None
            self._expressions[name] = self._expression(self._definition(name).body)
        return self._expressions[name] or _fail(f"the terminal {name} contains itself. Make it a rule, in lower case")

    def _expression(self, body: Node) -> Node:
        """The body of a terminal, with its names and patterns read."""

        def read(node: Node) -> Node:
            if isinstance(node, Name):
                if not is_terminal(node.name):
                    _fail(f"the rule {node.name} stands where only a terminal can")
                return self._named_expression(node.name)
            if _needs_a_rule(node):
                _fail(f"{label_of(node)} cannot stand in a terminal. Move it to a rule, in lower case")
            if isinstance(node, Choice):  # Lark tries the longest first, which matters beside a lazy repeat
                widths = tree.widths(node)
                return Choice(tuple(sorted(node.parts, key=lambda part: widths[part][::-1], reverse=True)))
            return patterns.read_pattern(node.source, self.options) if isinstance(node, Regex) else node

        return tree.rebuild(body, read)

    def _terminal(self, body: Node, label: str) -> Node:
        key = repr(body) if isinstance(body, Name | Text | Regex) else body  # these leaves are alike if written alike
        if key not in self._terminals:
            expression = patterns.as_terminal(self._expression(body), label)
            self._terminals[key] = expression if expression is tree.EMPTY else Terminal(expression, label, greedy=True)
        return self._terminals[key]

    def _reference(self, use: Name, arguments: dict[str, Node]) -> Node:
        """Each rule, and each template with each set of arguments, becomes one rule of the result."""
        if use.name in arguments and not use.arguments:
            return arguments[use.name]
        if is_terminal(use.name):
            return self._terminal(use, use.name)
        passed = arguments.get(use.name)
        definition = self._definition(passed.name if isinstance(passed, Name) else use.name)
        if len(use.arguments) != len(definition.parameters):
            _fail(f"the rule {definition.name} takes {len(definition.parameters)} arguments, not {len(use.arguments)}")
        values = [part if self._is_template(part) else self._in_rule(part, arguments) for part in use.arguments]
        key = (definition.name, *(value.name if isinstance(value, Name) else value for value in values))
        if key not in self._instances:
            if values and len(self._instances) > len(self._definitions) + _MAX_INSTANCES:
                _fail(f"the template {definition.name} expands without end")
            # "start" is kept free for a rule that nothing uses, since the trailing gap is added to it.
            suffix = f" #{len(self._instances)}" if values else " " * (definition.name == "start")
            self._instances[key] = definition.name + suffix
            self._pending.append(
                (self._instances[key], definition, dict(zip(definition.parameters, values, strict=True)))
            )
        return Name(self._instances[key], value=use.value)

    def _is_template(self, node: Node) -> bool:
        definition = self._definitions.get(node.name) if isinstance(node, Name) and not node.arguments else None
        return definition is not None and bool(definition.parameters)

    def _rule(self, definition: Definition, arguments: dict[str, Node]) -> Node:
        attributes = [(key, value) for key, value in definition.attributes if key != "capture"]
        if not attributes:
            return self._in_rule(definition.body, arguments)
        body = definition.body
        whole = _needs_a_rule(body) and isinstance(body, Directive | Nested)
        return Controlled(
            self._in_rule(body, arguments) if whole else self._expression(body),
            tuple((key, value if isinstance(value, str) else self._expression(value)) for key, value in attributes),
        )

    def _in_rule(self, node: Node, arguments: dict[str, Node]) -> Node:
        match node:
            case Name():
                return self._reference(node, arguments)
            case Nested():
                return Embedded(self._translate(node.document))
            case _ if _needs_a_rule(node):
                return node
            case Choice() if len(words := [part for part in node.parts if isinstance(part, Text) and part.text]) > 1:
                # Any of them may match, whatever a longer one does, so one terminal that is not greedy does for all.
                key = tuple(word.text for word in words)
                either = self._terminals.setdefault(key, Terminal(Choice(tuple(words)), label_of(words[0])))
                others = [part for part in node.parts if not (isinstance(part, Text) and part.text)]
                return tree.choice([either, *(self._in_rule(part, arguments) for part in others)])
            case tree.Concat() | Choice() | tree.Repeat():
                return tree.with_children(node, [self._in_rule(part, arguments) for part in tree.children(node)])
        return self._terminal(node, label_of(node) or "in a rule")


def _merged(document: Document) -> dict[str, Definition]:
    definitions: dict[str, Definition] = {}
    for name, path in dict.fromkeys(document.imports):
        if path not in _LIBRARY:
            _fail(f"{path} cannot be imported. Only the terminals of common and unicode can: paste any other rules in")
        if name in definitions:
            _fail(f"{name} is imported twice")
        definitions[name] = Definition(name, Regex(_LIBRARY[path]), "new", (), ())
    for definition in document.definitions:
        earlier = definitions.get(definition.name)
        if earlier is not None and definition.mode == "new":
            _fail(f"{definition.name} is defined twice. To change it, use %override or %extend")
        if earlier is None and definition.mode != "new":
            _fail(f"%{definition.mode} names {definition.name}, which is not defined before it")
        if earlier is not None and definition.mode == "extend":
            definition = replace(earlier, body=tree.choice([definition.body, earlier.body]))
        definitions[definition.name] = definition
    return definitions
