"""One tool, from a Python function or from OpenAI's or MCP's description of it."""

import functools
import json
import typing
import warnings
from typing import Any

from transformers.utils import get_json_schema
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema import compile_schema
from hf_ext.grammar.schema.logic import Logic
from hf_ext.grammar.schema.python_types import describe
from hf_ext.grammar.schema.quoting import QUOTE_MARKER
from hf_ext.grammar.schema.shapes import Object, claims_of, holds


class Tool:
    """Its description for the chat template, and the schema that its arguments must fit."""

    def __init__(self, tool: Any) -> None:
        from_hints, quoting = callable(tool), _quoting_arguments(tool)
        tool = _as_dict(tool)
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise TypeError('A tool must be a Python function, or a dictionary with a "name" and "parameters".')
        self.name: str = function["name"]
        if not self.name or any(char.isspace() or char in "<>" for char in self.name):
            raise ValueError(f"The tool name {self.name!r} must be one word, without < or >.")
        self.description = tool if "function" in tool else {"type": "function", "function": tool}
        others = sorted(function.keys() - {"name", "description", "parameters", "return", "strict", "type"})
        if others and "parameters" not in function:
            raise ValueError(f'The tool {self.name!r} has {others} but no "parameters". Put its schema under that key.')
        parameters = function.get("parameters") or {"properties": {}}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise ValueError(f"The parameters of the tool {self.name!r} must be the JSON schema of an object.")
        schema = {"type": "object", **_exact(parameters, from_hints)}
        for name, hint in quoting.items():
            schema["properties"][name] = described = describe(hint)[0]
            schema.setdefault("$defs", {}).update(described.pop("$defs", {}))
        if "properties" in parameters and not parameters.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            schema.setdefault("additionalProperties", False)  # function(**arguments) would fail on others
        try:
            self.schema = compile_schema(schema, key_order="any", strict=False)
        except GrammarError as error:
            raise GrammarError(f"The tool {self.name!r} has a bad schema. {error}") from error
        if self.schema.unenforced:
            warnings.warn(
                f"The tool {self.name!r} has keywords that no grammar can enforce: "
                f"{', '.join(self.schema.unenforced)}. hf_ext.generate() checks them afterwards.",
                stacklevel=2,
            )

    def problem(self, arguments: Any) -> str:
        """Why these arguments do not fit, or `""`."""
        try:
            self.schema.parse(json.dumps(arguments))
        except ValueError as error:
            return str(error)
        return ""

    @functools.cached_property
    def _shapes(self) -> list[Object]:
        union = Logic().union(claims_of(self.schema.root))
        return [shape for shape in union.get("object", ()) if isinstance(shape, Object)]

    @functools.cached_property
    def keys(self) -> set[str]:
        """The arguments that the schema names, in any of its branches."""
        return {key for shape in self._shapes for key in (*shape.required, *dict(shape.named))}

    def permits(self, key: str, value: Any) -> bool:
        """Whether one argument fits, in some branch of the schema."""
        return any(all(holds(claim, value) for claim in shape.member(key)) for shape in self._shapes)


def _as_dict(tool: Any) -> Any:
    if callable(tool):
        try:
            return get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise ValueError(f"{error}. A tool needs type hints and a docstring with an Args section.") from error
    if hasattr(tool, "model_dump"):  # MCP's client lists tools as pydantic objects
        tool = tool.model_dump(by_alias=True, exclude_none=True)
    if isinstance(tool, dict) and "inputSchema" in tool:
        return {
            "name": tool.get("name"),
            "description": tool.get("description") or "",
            "parameters": tool["inputSchema"],
        }
    return tool


def _quoting_arguments(tool: Any) -> dict[str, Any]:
    """The hints of a function's arguments that hold a `Quote`, which transformers reads as a plain string."""

    def has_quote(hint: Any) -> bool:
        return hint is QUOTE_MARKER or any(map(has_quote, typing.get_args(hint)))

    hints = typing.get_type_hints(tool, include_extras=True) if callable(tool) else {}
    return {name: hint for name, hint in hints.items() if name != "return" and has_quote(hint)}


def _exact(schema: Any, from_hints: bool) -> Any:
    """transformers writes `Optional[...]` as OpenAPI's `nullable`, and leaves out the length of a `tuple[...]`."""
    if isinstance(schema, list):
        return [_exact(item, from_hints) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    for key in schema.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(schema[key], dict):
            schema[key] = {name: _exact(value, from_hints) for name, value in schema[key].items()}
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}:
        schema[key] = _exact(schema[key], from_hints)
    if from_hints and "prefixItems" in schema:
        schema["minItems"] = schema["maxItems"] = len(schema["prefixItems"])
    if schema.get("nullable") is True:
        del schema["nullable"]
        return {"anyOf": [schema, {"type": "null"}]}
    return schema
