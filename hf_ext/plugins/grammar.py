"""The logits processor that enforces grammars and tool calls."""

from collections.abc import Sequence

import torch
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from hf_ext.frame import CallFinder
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.grammar import read_grammars
from hf_ext.options.controls import Controls
from hf_ext.plugins.driver import Driver, Plugin
from hf_ext.reasoning.choice import ReasoningArgument, ReasoningChoice
from hf_ext.tokens import vocabulary_of
from hf_ext.tools.format import ToolFormat
from hf_ext.tools.toolbox import Toolbox, ToolChoice


class GrammarLogitsProcessor(Plugin, LogitsProcessor):
    """Lets the model write only what a grammar allows, and then only EOS.

    It works with sampling, beams and assistants, and can be reused and shared between threads.

    Args:
        tokenizer: The model's tokenizer.
        grammar: A `Grammar`, a JSON schema or a type; or a list with one of those, or `None`, for each prompt.
        tools: Python functions or JSON schemas, as for `apply_chat_template`. Calls to them are enforced.
        tool_choice: `"auto"`, `"required"`, `"none"` or a tool's name, also in OpenAI's forms.
        tool_format: The syntax of calls: a `ToolFormat` or a preset's name. `"auto"` learns it from the chat template.
        parallel_tool_calls: Whether one reply may hold several calls.
        close_at_limit: As `max_new_tokens` nears, steer the output so that it ends valid.
        reasoning: `"auto"`, a preset's name, a `ReasoningFormat` or `None`. The grammar binds only the answer.
        prompt_length: Where the output begins. Needed only outside `generate()`.

    Example:
        >>> from hf_ext import Grammar, GrammarLogitsProcessor
        >>> processor = GrammarLogitsProcessor(tokenizer, Grammar.choice([" Yes", " No"]))
        >>> inputs = tokenizer("Is the sea salty?", return_tensors="pt")
        >>> output = model.generate(**inputs, logits_processor=[processor], max_new_tokens=8)
        >>> tokenizer.decode(output[0], skip_special_tokens=True).endswith((" Yes", " No"))
        True
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        grammar: object = None,
        *,
        tools: Sequence[object] | None = None,
        tool_choice: ToolChoice = "auto",
        tool_format: str | ToolFormat = "auto",
        parallel_tool_calls: bool = True,
        close_at_limit: bool = False,
        reasoning: ReasoningArgument = "auto",
        prompt_length: int | None = None,
    ) -> None:
        super().__init__()
        vocabulary, (grammars, per_prompt) = vocabulary_of(tokenizer), read_grammars(grammar)
        toolbox = Toolbox.of(tokenizer, tools, tool_choice, tool_format, parallel_tool_calls)
        if not grammars or (grammar is None and toolbox is None):
            raise ValueError("GrammarLogitsProcessor needs a grammar or tools. For any JSON, pass Grammar.json().")
        choice = ReasoningChoice(reasoning, tokenizer)
        controls = {item: Controls(vocabulary, choice, item, toolbox, close_at_limit) for item in grammars}
        if any(item.needs_source for item in controls.values()):
            raise GrammarError(
                "A logits processor cannot tell which part of its prompt to quote. "
                "Pass Grammar.json(..., source=text), or use hf_ext.generate(), which tools with quotes need."
            )
        finder = CallFinder(type(self).__name__, prompt_length)
        self._driver = Driver(
            finder, tokenizer, [controls[item] for item in grammars], "grammars" if per_prompt else None
        )

        # Compile now, so that a bad grammar fails here. Only a prompt can still change the tools' syntax.
        known = toolbox is not None and toolbox.guess_format() is not None
        for item in controls.values():
            item.constraint(item.dialect(b"".join(item.reasoning.turn[:1])) if known else None)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self._driver.constrain(input_ids, scores)
