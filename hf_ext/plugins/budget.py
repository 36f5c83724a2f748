"""The logits processor that limits how long a model thinks."""

import torch
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from hf_ext.frame import CallFinder
from hf_ext.options.controls import Budget, Controls
from hf_ext.plugins.driver import Driver, Plugin
from hf_ext.reasoning.choice import ReasoningArgument, ReasoningChoice
from hf_ext.tokens import vocabulary_of


class ThinkingBudgetLogitsProcessor(Plugin, LogitsProcessor):
    """Closes the reasoning after `budget` generated tokens, and keeps the model from reopening it.

    A character under way is finished first. The closing marker comes on top of the budget.
    Forcing the end of reasoning is from Muennighoff et al., "s1: Simple test-time scaling" (2025).

    Args:
        tokenizer: The model's tokenizer.
        budget: How many reasoning tokens to allow.
        reasoning: `"auto"`, a preset's name or a `ReasoningFormat`.
        lead_in: Text to force before the closing marker, such as `"\\nTime to answer.\\n"`.
        prompt_length: Where the output begins. Needed only outside `generate()`.

    Example:
        >>> from hf_ext import ThinkingBudgetLogitsProcessor
        >>> budget = ThinkingBudgetLogitsProcessor(tokenizer, 4, reasoning="think")
        >>> inputs = tokenizer("What is 17 * 3? <think>", return_tensors="pt")
        >>> output = model.generate(**inputs, logits_processor=[budget], min_new_tokens=12, max_new_tokens=12)
        >>> "</think>" in tokenizer.decode(output[0])
        True
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        budget: int,
        *,
        reasoning: ReasoningArgument = "auto",
        lead_in: str = "",
        prompt_length: int | None = None,
    ) -> None:
        super().__init__()
        choice = ReasoningChoice(reasoning, tokenizer)
        controls = Controls(vocabulary_of(tokenizer), choice, budget=Budget(budget, lead_in), tools_unknown=True)
        self._driver = Driver(CallFinder(type(self).__name__, prompt_length), tokenizer, [controls], None)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self._driver.constrain(input_ids, scores)
