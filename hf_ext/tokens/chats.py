"""Render a chat, whether its template is a tokenizer's Jinja, a processor's, or Python code."""

import copy
from typing import TYPE_CHECKING, Any, TypeAlias, Union
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from hf_ext.tokens.vocabulary import vocabulary_of

if TYPE_CHECKING:  # slow to import, and a grammar needs no processor
    from transformers import ProcessorMixin

TokenizerOrProcessor: TypeAlias = Union[PreTrainedTokenizerBase, "ProcessorMixin"]

_WITH_TEMPLATE: WeakKeyDictionary["ProcessorMixin", tuple[object, PreTrainedTokenizerBase]] = WeakKeyDictionary()


def is_processor(source: object) -> bool:
    inner = getattr(source, "tokenizer", None)
    return isinstance(inner, PreTrainedTokenizerBase) and not isinstance(source, PreTrainedTokenizerBase)


def tokenizer_of(source: TokenizerOrProcessor) -> PreTrainedTokenizerBase:
    """A processor's tokenizer, with the processor's chat template. Anything else is returned as it is.

    Where their templates differ, this is a shallow copy, which is kept so that what is cached for it lasts.
    """
    if not is_processor(source):
        return source
    tokenizer, template = source.tokenizer, getattr(source, "chat_template", None)
    if not template or template == tokenizer.chat_template:
        return tokenizer
    if source not in _WITH_TEMPLATE or _WITH_TEMPLATE[source][0] is not tokenizer:
        _WITH_TEMPLATE[source] = tokenizer, copy.copy(tokenizer)
    twin = _WITH_TEMPLATE[source][1]
    vars(twin).update(vars(tokenizer), chat_template=template)
    return twin


def renders_in_code(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the class builds chats itself, as mistral-common's does. Its text may not tokenize to the same ids."""
    return type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template


def takes_chats(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.chat_template) or renders_in_code(tokenizer)


def chat_ids(tokenizer: PreTrainedTokenizerBase, messages: list[Any], **options: Any) -> list[int]:
    return list(tokenizer.apply_chat_template(messages, tokenize=True, return_dict=False, **options))


def chat_text(tokenizer: PreTrainedTokenizerBase, messages: list[Any], **options: Any) -> str:
    """The prompt that the model would read, special tokens included."""
    if renders_in_code(tokenizer):
        return vocabulary_of(tokenizer).join(chat_ids(tokenizer, messages, **options)).decode(errors="replace")
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)
