"""Watermarks, grammars, stop strings and reasoning controls for transformers' `generate()`.

Only the names in `__all__` are public. Every submodule is private and may change.
"""

from hf_ext.decoding import fast_decode
from hf_ext.generation import Completion, astream, generate, stream
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.grammar import Grammar
from hf_ext.grammar.processor import GrammarLogitsProcessor
from hf_ext.reasoning.budget import ThinkingBudgetLogitsProcessor
from hf_ext.reasoning.formats import ReasoningFormat
from hf_ext.reasoning.results import Delta, ToolCall
from hf_ext.reasoning.splitter import ReasoningSplitter
from hf_ext.stopping.criteria import StopStringCriteria
from hf_ext.tokens import find_eos_token_ids
from hf_ext.watermark import Detection, GumbelLogitsProcessor, GumbelWatermark, Span

__all__ = [
    "Completion",
    "Delta",
    "Detection",
    "Grammar",
    "GrammarError",
    "GrammarLogitsProcessor",
    "GumbelLogitsProcessor",
    "GumbelWatermark",
    "ReasoningFormat",
    "ReasoningSplitter",
    "Span",
    "StopStringCriteria",
    "ThinkingBudgetLogitsProcessor",
    "ToolCall",
    "astream",
    "fast_decode",
    "find_eos_token_ids",
    "generate",
    "stream",
]
