"""Watermarks, grammars, stop strings and reasoning controls for transformers' `generate()`.

Only the names in `__all__` are public. Every submodule is private and may change.
"""

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.grammar import Grammar
from hf_ext.tokens import find_eos_token_ids
from hf_ext.watermark import Detection, GumbelLogitsProcessor, GumbelWatermark

__all__ = [
    "Detection",
    "Grammar",
    "GrammarError",
    "GumbelLogitsProcessor",
    "GumbelWatermark",
    "find_eos_token_ids",
]
