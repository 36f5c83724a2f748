"""Part evaluation data into prompts for the model and references for the metric."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_ext.prompts import list_prompts, refuse_table

_IGNORED_LABEL = -100
_OPTION_COLUMNS = ("tools", "chat_template_kwargs")  # TRL reads these from each row


class Examples(NamedTuple):
    prompts: list[Any]  # without their answers
    requests: list[Any]  # the same, each with its row's options
    references: list[Any] | None  # those given, or else the answers, if any


def read_examples(prompts: Any, references: Any, tokenizer: PreTrainedTokenizerBase) -> Examples:
    refuse_table(prompts)
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        prompts = list(prompts)
    has_rows = isinstance(prompts, list) and any(isinstance(row, Mapping) and "role" not in row for row in prompts)
    items = prompts if has_rows else list_prompts(prompts)
    pairs = [_part(item, index) for index, item in enumerate(items)]
    if not pairs:
        raise ValueError("There are no prompts to evaluate. Pass at least one.")
    if references is not None:
        references = _read_references(references, tokenizer)
        if len(references) != len(pairs):
            raise ValueError(f"Got {len(references)} references for {len(pairs)} prompt(s). Pass one for each.")
    elif any(answer is not None for _, answer in pairs):
        references = [answer for _, answer in pairs]
    shown = [prompt for prompt, _ in pairs]
    return Examples(shown, list(map(_with_options, shown, items)), references)


def _with_options(prompt: Any, item: Any) -> Any:
    """A dataset may hold the options as JSON text, since their fields differ from row to row."""
    given = {name: item[name] for name in _OPTION_COLUMNS if item.get(name)} if isinstance(item, Mapping) else {}
    options = {name: json.loads(value) if isinstance(value, str) else value for name, value in given.items()}
    return {"prompt" if isinstance(prompt, str) else "messages": prompt, **options} if options else prompt


def _part(item: Any, index: int) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        if item.get("prompt") is not None:
            return item["prompt"], _answer(item.get("completion"))
        if item.get("messages") is None:
            raise ValueError(
                f'Row {index} has no "prompt" or "messages" to tell the prompt from the answer, only {list(item)}. '
                "Pass the prompts alone, and the answers as references=."
            )
        item = item["messages"]
    # generate() would continue this turn, and the metric would score an answer that the model was shown.
    if isinstance(item, list | tuple) and _is_one_reply(item[-1:]):
        if len(item) == 1:
            raise ValueError(f"Prompt {index} is only an assistant's answer. Add the message that it answers.")
        return item[:-1], _answer(item[-1:])
    return item, None


def _is_one_reply(value: Any) -> bool:
    if not isinstance(value, list | tuple) or len(value) != 1:
        return False
    return isinstance(value[0], Mapping) and value[0].get("role") == "assistant"


def _answer(value: Any) -> Any:
    """A reply's text. One with tool calls stays a message."""
    if not _is_one_reply(value):
        return value
    return value[0] if value[0].get("tool_calls") else value[0].get("content")


def _read_references(references: Any, tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    if isinstance(references, str):
        return [references]
    if isinstance(references, bytes | Mapping) or not isinstance(references, Iterable):
        raise TypeError(f"references must be a list with one item for each prompt, got {type(references).__name__}.")
    given = list(references)
    values = [item.tolist() if hasattr(item, "tolist") else item for item in given]
    if not all(isinstance(value, list | tuple) and all(type(n) is int for n in value) for value in values):
        return [_answer(value) for value in values]
    # A plain list of integers may be the answer itself, so it takes an array or a -100 to mean token ids.
    if not any(hasattr(item, "tolist") or _IGNORED_LABEL in item for item in given):
        return values
    rows = [[token for token in value if token != _IGNORED_LABEL] for value in values]
    for index, row in enumerate(rows):
        if not all(0 <= token < len(tokenizer) for token in row):
            raise ValueError(f"Reference {index} looks like token ids, but not this tokenizer's. Pass it as text.")
    return [tokenizer.decode(row, skip_special_tokens=True, clean_up_tokenization_spaces=False) for row in rows]
