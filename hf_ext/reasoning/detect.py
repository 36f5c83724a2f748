"""Tell a tokenizer's reasoning format from its templates.

The vocabulary is no evidence: checkpoints that never reason share tokenizers with those that do.
"""

import re
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hf_ext.reasoning.formats import PRESETS, ReasoningFormat
from hf_ext.reasoning.learning import learn_format
from hf_ext.reasoning.template import ChatTemplate, template_text
from hf_ext.tokens.chats import chat_text

# Most specific first.
_DISTINCTIVE = (
    ("<ifm|think", "k2_horizon"),
    ("to=self", "muse"),
    ("<|channel|>", "harmony"),
    ("<|content_thinking|>", "inkling"),
    ("<|channel>", "gemma4"),
    ("<|open|>think", "kimi_k3"),
    ("<|START_THINKING|>", "cohere"),
    ("<|plamo:begin_think", "plamo3"),
    ("<|inner_prefix|>", "apertus"),
    ("◁think▷", "kimi_vl"),
    ("<seed:think>", "seed_oss"),
    ("<mm:think>", "minimax_m3"),
    ("[THINK]", "mistral"),
    ("Here is my thought process", "granite_3_2"),
)
# Many families write <think>; their tool or wrapper markers tell them apart.
_THINK_FAMILIES = (
    ("function_calls", "think"),
    ("｜DSML｜", "deepseek_v4"),
    ("<|tool_calls_section_begin|>", "kimi_k2"),
    ("<minimax:tool_call>", "minimax_m2"),
    ("<zyphra_tool_call>", "zaya"),
    ("<answer>", "hunyuan"),
    ("<response>", "think_response"),
    ("<arg_key>", "glm"),
    ("<tool_call>", "qwen3"),
    ("", "think"),
)
SUFFIXED_THINK = re.compile(r"<think(:[\w.-]+)>")


def generation_prompt(tokenizer: PreTrainedTokenizerBase) -> str:
    """What the chat template appends to ask for an assistant turn, or `""` if that cannot be told."""
    try:
        without, with_it = (
            chat_text(tokenizer, [{"role": "user", "content": "Hi"}], add_generation_prompt=add)
            for add in (False, True)
        )
    except (TemplateError, TypeError, ValueError):  # there is none, or it wants other messages
        return ""
    return with_it[len(without) :] if with_it.startswith(without) else ""


def detect_format(tokenizer: PreTrainedTokenizerBase) -> tuple[str | ReasoningFormat | None, str | None]:
    """Return a preset's name, a format or `None`, and the suffix of a preset that takes one."""
    # Templates assemble markers from variables, so what they render counts too.
    name, suffix = _from_text(template_text(tokenizer) + generation_prompt(tokenizer), tokenizer)
    declared = _from_response_template(getattr(tokenizer, "response_template", None) or {})
    if declared is None:
        return name or ChatTemplate(tokenizer).learned(learn_format), suffix
    # A preset for the same markers says more than the declaration can, such as efforts and channels.
    if name in ("k2_horizon", "hy") or (name and PRESETS[name].get("end", [*declared.end]) == [*declared.end]):
        return name, suffix
    return declared, None


def _from_text(text: str, tokenizer: PreTrainedTokenizerBase) -> tuple[str | None, str | None]:
    for marker, name in _DISTINCTIVE:
        if marker in text:
            return name, None
    if "<think{" in text or SUFFIXED_THINK.search(text):  # the template may format the suffix in
        suffixed = SUFFIXED_THINK.search(text + "".join(tokenizer.get_added_vocab()))
        return "hy", suffixed[1] if suffixed else None
    if "<think>" in text or "</think>" in text:
        return next(name for marker, name in _THINK_FAMILIES if marker in text), None
    return None, None


def _from_response_template(template: dict[str, Any]) -> ReasoningFormat | None:
    """Read literal delimiters. Templates with regular expressions are left to transformers' own parser."""
    fields = template.get("fields", {})
    field: Any = next((fields[name] for name in ("reasoning_content", "thinking", "reasoning") if name in fields), {})
    if not field.get("open") or not field.get("close"):
        return None
    return ReasoningFormat(
        start=field["open"],
        end=field["close"],
        handoff=fields.get("tool_calls", {}).get("open") or (),
        turn=template.get("start_anchor") or (),
    )
