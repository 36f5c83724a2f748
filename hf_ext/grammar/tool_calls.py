"""Grammars that enforce a tool call's name and arguments, in each syntax."""

import json
from typing import Any

from llguidance import regex_to_lark

from hf_ext.grammar import engine
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.grammar import Grammar
from hf_ext.reasoning.dialects import DIALECTS
from hf_ext.reasoning.tools import Tool, Toolbox

_ANY = "/(?s:.*)/"
_NOT_STRINGS = ["null", "boolean", "number", "array", "object"]
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _without(*markers: str) -> str:
    return f"{_ANY} & ~({_ANY} ({' | '.join(map(_literal, markers))}) {_ANY})"


def tool_grammar(toolbox: Toolbox, dialect: str, answer: Grammar | None) -> str:
    """Serialise the grammar of a reply that is calls or an answer. Without `answer`, any text is one."""
    writer = _Writer(dialect)
    opener = _literal(DIALECTS[dialect].opener)
    options = []
    if not toolbox.required:
        options.append("TEXT?" if answer is None else writer.embed(answer))
    if toolbox.callable:
        calls = " | ".join(writer.call(tool) for tool in toolbox.callable.values())
        single = toolbox.choice in toolbox.callable and toolbox.choice != "auto"
        if dialect.startswith("k2"):
            writer.rules.append(f'call: "<ifm|tool_call>" ({calls}) "</ifm|tool_call>" "\\n"?')
            block = f'"\\n"? call{"" if single else "+"} "</ifm|tool_calls>"'
        else:
            writer.rules.append(f'call: "\\n"? ({calls}) "\\n"? "</tool_call>"')
            block = "call" if single else f'call ("\\n"? {opener} call)*'
        # Text and the marker that ends it are one terminal, because the lexer is greedy and never backs up.
        lead = writer.terminal(f"TEXT {opener}") if options and answer is None else opener
        options.append(f"{lead} {block}")
    lark = "\n".join([f"start: {' | '.join(options)}", f"TEXT: {_without(DIALECTS[dialect].opener)}", *writer.rules])
    return engine.serialise([{"lark_grammar": lark}, *writer.embedded])


class _Writer:
    def __init__(self, dialect: str) -> None:
        self._dialect = dialect
        self.rules: list[str] = []
        self.embedded: list[engine.Spec] = []

    def terminal(self, body: str) -> str:
        name = f"T{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def embed(self, grammar: Grammar) -> str:
        name = f"g{len(self.embedded)}"
        self.embedded.append({**grammar._spec, "name": name})
        return f"@{name}"

    def call(self, tool: Tool) -> str:
        try:
            arguments = Grammar.json(tool.schema)
            if self._dialect in ("hermes", "k2_json"):
                head = _literal(f'{{"name": {_literal(tool.name)}, "arguments": ')
                return f'{head} {self.embed(arguments)} "}}"'
            return self._xml_call(tool)
        except GrammarError as error:
            raise GrammarError(f"The tool {tool.name!r} cannot be enforced. {error}") from error

    def _xml_call(self, tool: Tool) -> str:
        properties, required = tool.schema.get("properties", {}), tool.schema.get("required", [])
        known = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}
        if other := (tool.schema.keys() - known - _ANNOTATIONS) | (set(required) - properties.keys()):
            raise GrammarError(f"An XML call cannot express {sorted(other)}: list each argument under properties.")
        qwen = self._dialect == "qwen_xml"
        parts = [_literal(f"<function={tool.name}>\n") if qwen else f'{_literal(tool.name)} "\\n"?']
        for key, schema in properties.items():
            if qwen:
                value = self._value(tool, key, schema, "\n</parameter>", "\n<parameter=")
                argument = " ".join([_literal(f"<parameter={key}>\n"), value, r'"\n"'])
            else:
                head = _literal(f"<ifm|arg_key>{key}</ifm|arg_key>") + r' "\n"?'
                if self._dialect == "k2_xml_typed":
                    head += r' (/<ifm\|arg_type>[^<\n]{1,40}<\/ifm\|arg_type>/ "\n"?)?'
                argument = rf'{head} "<ifm|arg_value>" {self._value(tool, key, schema, "</ifm|arg_value>")} "\n"?'
            parts.append(f"({argument}){'' if key in required else '?'}")
        return " ".join([*parts, '"</function>"'] if qwen else parts)

    def _value(self, tool: Tool, key: str, schema: Any, closer: str, *forbidden: str) -> str:
        """An XML value and its closer. A string stands bare, and anything else is JSON."""
        options = [
            self.terminal(f"({pattern} & {_without(closer, *forbidden)}) {_literal(closer)}")
            for pattern in _string_patterns(schema, tool.schema, key)
        ]
        shared = {name: tool.schema[name] for name in ("$defs", "definitions", "$schema") if name in tool.schema}
        try:
            others = Grammar.json({**shared, "allOf": [schema, {"type": _NOT_STRINGS}]})
            options.append(f"{self.embed(others)} {_literal(closer)}")
        except GrammarError:  # the whole schema compiled, so this says that only strings fit
            if not options:
                raise
        return f"({' | '.join(options)})"


def _string_patterns(schema: Any, root: dict[str, Any], key: str, depth: int = 0) -> list[str]:
    """Terminals that together match the strings which `schema` permits."""
    if isinstance(schema, bool):
        return [_ANY] if schema else []
    kinds = schema.get("type", "string")
    if "string" not in ([kinds] if isinstance(kinds, str) else kinds):
        return []
    keywords = schema.keys() - _ANNOTATIONS - {"type"}
    if keywords in ({"enum"}, {"const"}):
        return [_literal(value) for value in schema.get("enum", [schema.get("const")]) if isinstance(value, str)]
    if keywords in ({"anyOf"}, {"oneOf"}):
        return [p for branch in schema[keywords.pop()] for p in _string_patterns(branch, root, key, depth)]
    if keywords == {"$ref"} and schema["$ref"].count("/") == 2 and depth < 32:
        _, group, name = schema["$ref"].split("/")
        return _string_patterns(root[group][name], root, key, depth + 1)
    if other := keywords & {"enum", "const", "anyOf", "oneOf", "allOf", "$ref", "not", "if"}:
        raise GrammarError(f"An XML call cannot combine {sorted(other)} in the string {key!r}. Simplify its schema.")
    pattern = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    for regex in filter(None, [schema.get("pattern")]):
        pattern += f" & /{regex_to_lark(regex, 'dw')}/"
    return [pattern]
