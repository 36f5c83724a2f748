"""Watermarks, grammars, stop strings and reasoning controls for transformers' `generate()`.

Only the names in `__all__` are public. Every submodule is private and may change.

Each name's docstring has an example. They take for granted a chat model and its tokenizer, such as these:

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hf_ext.api.classify import classify as classify
    from hf_ext.api.functions import astream as astream
    from hf_ext.api.functions import generate as generate
    from hf_ext.api.functions import stream as stream
    from hf_ext.api.score import score as score
    from hf_ext.api.splitter import ReasoningSplitter as ReasoningSplitter
    from hf_ext.engine.fast_decode import fast_decode as fast_decode
    from hf_ext.engine.prefix_cache import PrefixCache as PrefixCache
    from hf_ext.extraction.function import extract as extract
    from hf_ext.extraction.results import Extraction as Extraction
    from hf_ext.grammar.errors import GrammarError as GrammarError
    from hf_ext.grammar.grammar import Grammar as Grammar
    from hf_ext.grammar.schema.quoting import Quote as Quote
    from hf_ext.grammar.schema.quoting import Quoted as Quoted
    from hf_ext.plugins.budget import ThinkingBudgetLogitsProcessor as ThinkingBudgetLogitsProcessor
    from hf_ext.plugins.grammar import GrammarLogitsProcessor as GrammarLogitsProcessor
    from hf_ext.plugins.stops import StopStringCriteria as StopStringCriteria
    from hf_ext.plugins.watermark import GumbelLogitsProcessor as GumbelLogitsProcessor
    from hf_ext.reasoning.formats import ReasoningFormat as ReasoningFormat
    from hf_ext.results import Classification as Classification
    from hf_ext.results import Completion as Completion
    from hf_ext.results import Delta as Delta
    from hf_ext.results import ToolCall as ToolCall
    from hf_ext.server.function import serve as serve
    from hf_ext.tokens import find_eos_token_ids as find_eos_token_ids
    from hf_ext.tools.format import ToolFormat as ToolFormat
    from hf_ext.trainer import GenerationEvalCallback as GenerationEvalCallback
    from hf_ext.trainer.rollout import grpo_rollout as grpo_rollout
    from hf_ext.watermark import Detection as Detection
    from hf_ext.watermark import GumbelWatermark as GumbelWatermark
    from hf_ext.watermark import KeyRing as KeyRing
    from hf_ext.watermark import Span as Span

# A name is imported on first use, so that `hf-ext --help` does not wait for torch, nor generating for the Trainer.
_MODULES = {
    "Classification": "hf_ext.results",
    "Completion": "hf_ext.results",
    "Delta": "hf_ext.results",
    "Detection": "hf_ext.watermark",
    "Extraction": "hf_ext.extraction.results",
    "GenerationEvalCallback": "hf_ext.trainer",
    "Grammar": "hf_ext.grammar.grammar",
    "GrammarError": "hf_ext.grammar.errors",
    "GrammarLogitsProcessor": "hf_ext.plugins.grammar",
    "GumbelLogitsProcessor": "hf_ext.plugins.watermark",
    "GumbelWatermark": "hf_ext.watermark",
    "KeyRing": "hf_ext.watermark",
    "PrefixCache": "hf_ext.engine.prefix_cache",
    "Quote": "hf_ext.grammar.schema.quoting",
    "Quoted": "hf_ext.grammar.schema.quoting",
    "ReasoningFormat": "hf_ext.reasoning.formats",
    "ReasoningSplitter": "hf_ext.api.splitter",
    "Span": "hf_ext.watermark",
    "StopStringCriteria": "hf_ext.plugins.stops",
    "ThinkingBudgetLogitsProcessor": "hf_ext.plugins.budget",
    "ToolCall": "hf_ext.results",
    "ToolFormat": "hf_ext.tools.format",
    "astream": "hf_ext.api.functions",
    "classify": "hf_ext.api.classify",
    "extract": "hf_ext.extraction.function",
    "fast_decode": "hf_ext.engine.fast_decode",
    "find_eos_token_ids": "hf_ext.tokens",
    "generate": "hf_ext.api.functions",
    "grpo_rollout": "hf_ext.trainer.rollout",
    "score": "hf_ext.api.score",
    "serve": "hf_ext.server.function",
    "stream": "hf_ext.api.functions",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
