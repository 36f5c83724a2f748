"""Read the `tools=`, `tool_choice=`, `tool_format=` and `parallel_tool_calls=` arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from hf_ext.grammar.schema.logic import Logic
from hf_ext.grammar.schema.shapes import Object, claims_of
from hf_ext.reasoning.template import ChatTemplate
from hf_ext.tools.detect import Detection, detect_flat_format, detect_format
from hf_ext.tools.format import ToolFormat, openings
from hf_ext.tools.grammars import AllowedCalls
from hf_ext.tools.presets import K2_MARKER, PRESETS, described_format
from hf_ext.tools.probes import message_style
from hf_ext.tools.tool import Tool

ToolChoice = str | Mapping[str, Any]
_MODES = ("auto", "required", "none")


class Toolbox:
    """The tools of a request, which of them may be called, and in what format."""

    def __init__(
        self,
        template: ChatTemplate,
        tools: Sequence[Any],
        choice: ToolChoice,
        format_: str | ToolFormat,
        parallel: bool,
    ) -> None:
        if not isinstance(tools, list | tuple):
            raise TypeError(f"tools must be a list of functions or schemas, got {type(tools).__name__}.")
        known = [Tool(tool) for tool in tools]
        self.descriptions = [tool.description for tool in known]
        by_name = {tool.name: tool for tool in known}
        if len(by_name) < len(known):
            raise ValueError("Two tools have the same name. Rename one.")
        self.choice = _read_choice(choice, by_name, parallel)
        self._template_text = template.text
        self._format, self._refusal = _read_format(format_, template)
        if self._refusal and (flat_format := template.learned(detect_flat_format)):
            if not all(map(_is_flat, self.choice.tools.values())):
                raise ValueError(f"{self._refusal} Or allow only tools that take no array or object.")
            self._format, self._refusal = flat_format, ""
        if self._refusal and self.choice.tools:
            raise ValueError(self._refusal)
        self.message_style = template.learned(message_style)

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        tools: Sequence[Any] | None,
        choice: ToolChoice,
        format_: str | ToolFormat,
        parallel: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> "Toolbox | None":
        if not isinstance(parallel, bool):
            raise TypeError(f"parallel_tool_calls must be True or False, got {parallel!r}.")
        if tools:
            return cls(ChatTemplate(tokenizer, template_kwargs), tools, choice, format_, parallel)
        if choice not in ("auto", "none"):
            raise ValueError(f"A call cannot be demanded with tool_choice={choice!r:.80}: you need tools= for that.")
        _check_format(format_)
        return None

    def guess_format(self, prompt: str = "") -> ToolFormat | None:
        """None if nothing shows a format. Only where the template writes no calls does the prompt matter."""
        return self._format or (None if self._refusal else described_format(self._template_text, prompt))

    def format(self, prompt: bytes) -> ToolFormat | None:
        """The format that the model will use after this prompt. It may be unknown only if nothing may be called."""
        format_ = self.guess_format(prompt.decode(errors="replace"))
        if format_ is None and self.choice.tools:
            raise ValueError(
                "The chat template writes no tool calls, and neither it nor the prompt describes a known syntax. "
                f"If the model has one, pass tool_format= a ToolFormat or one of {list(PRESETS)}."
            )
        return format_

    @property
    def may_call(self) -> bool:
        return bool(self.choice.tools)

    @property
    def markers(self) -> list[str]:
        """The markers that open calls, as far as they are known without a prompt."""
        found = [] if self._format is None else openings(self._format, list(self.choice.tools)[:1])
        return list(dict.fromkeys(opening.opener for opening in found if opening.marked))


def _is_flat(tool: Tool) -> bool:
    """Whether no argument can be an array or an object. The empty key stands for those that are not declared."""
    logic = Logic()
    shapes = [
        shape for shape in logic.union(claims_of(tool.schema.root)).get("object", ()) if isinstance(shape, Object)
    ]
    values = (logic.union(shape.member(key)) for shape in shapes for key in ("", *tool.keys))
    return not any(value.get("array") or value.get("object") for value in values)


def _check_format(format_: object) -> None:
    if not isinstance(format_, ToolFormat) and format_ not in ("auto", *PRESETS):
        raise ValueError(f'tool_format must be "auto", a ToolFormat or one of {list(PRESETS)}, got {format_!r}.')


def _read_format(format_: str | ToolFormat, template: ChatTemplate) -> Detection:
    _check_format(format_)
    if isinstance(format_, ToolFormat):
        return Detection(format_)
    if format_ != "auto":
        return Detection(PRESETS[format_])
    # K2's template has three syntaxes, and a logits processor can tell the chosen one only from the prompt.
    return Detection() if K2_MARKER in template.text else template.learned(detect_format)


def _read_choice(choice: ToolChoice, tools: dict[str, Tool], parallel: bool) -> AllowedCalls:
    """Besides a mode or a name, this takes the forms of OpenAI's two APIs."""

    def name_in(entry: object) -> object:
        function = entry.get("function", entry) if isinstance(entry, Mapping) else None
        return function.get("name") if isinstance(function, Mapping) else None

    mode: object = choice
    names: list[object] = [] if choice == "none" else [*tools]
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        is_list = isinstance(allowed, Mapping) and isinstance(allowed.get("tools"), list) and allowed["tools"]
        mode, names = (allowed.get("mode", "auto"), list(map(name_in, allowed["tools"]))) if is_list else (None, [])
    elif choice not in _MODES:
        is_function = isinstance(choice, Mapping) and choice.get("type", "function") == "function"
        mode, names, parallel = "required", [name_in(choice) if is_function else choice], False
    if mode not in _MODES or not all(isinstance(name, str) and name in tools for name in names):
        raise ValueError(
            f'tool_choice must be "auto", "required", "none", or one of {list(tools)}, as a name or as '
            f'{{"type": "function", "function": {{"name": ...}}}}; got {choice!r}.'
        )
    chosen = {name: tool for name, tool in tools.items() if name in names}
    return AllowedCalls(chosen, mode == "required", parallel, tuple(name for name in tools if name not in chosen))
