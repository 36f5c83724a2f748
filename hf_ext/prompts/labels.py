"""Read `classify`'s labels, and spell each as the model would answer with it."""

import enum
import itertools
import typing
from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral
from typing import Any, Literal, NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_ext.reasoning.choice import ReasoningChoice
from hf_ext.reasoning.template import ANSWER, ChatTemplate, after_question
from hf_ext.tokens import vocabulary_of

_LONGEST_LABEL = 10_000  # characters


class Frame(NamedTuple):
    """What stands around a label, after the prompt."""

    lead: tuple[int, ...]  # such as an empty block of reasoning, or the header of the answer's channel
    space: str  # belongs to the label's first token
    end: int
    is_target: bool = False  # the label is an encoder-decoder's whole output, and `lead` is the decoder's start
    replaced: int = 0  # so many of the prompt's last tokens are part of `lead`, and tokenized with it

    def after(self, ids: list[int]) -> list[int]:
        """The ids that `lead` follows."""
        return ids[: len(ids) - self.replaced]


def read_labels(labels: object) -> dict[Hashable, str]:
    """Each label with its text: a string itself, an `Enum` member's value if that is a string, or else its name."""
    if parts := _literal_values(labels):
        labels = parts
    if isinstance(labels, str | bytes | Mapping) or not isinstance(labels, Iterable):
        raise TypeError(f"labels must be a list of strings, an Enum or a Literal, got {type(labels).__name__}.")
    by_text: dict[str, Hashable] = {}
    for label in labels:
        if isinstance(label, enum.Enum):
            text = label.value if isinstance(label.value, str) else label.name
        elif isinstance(label, str | Integral):
            text = str(label)
        else:
            raise TypeError(f"Each label must be a string, an integer or an Enum's member, got {label!r:.80}.")
        if not text.strip():
            raise ValueError(f"Label {len(by_text)} is empty. Give each label some text.")
        if len(text) > _LONGEST_LABEL:
            raise ValueError(
                f"Label {len(by_text)} is longer than the limit of {_LONGEST_LABEL:,} characters. Shorten it."
            )
        if text in by_text:
            raise ValueError(f"The label {text!r} is a duplicate. List each label once.")
        by_text[text] = label
    if not by_text:
        raise ValueError("labels is empty. Give at least one label.")
    if len(texts := {label: text for text, label in by_text.items()}) < len(by_text):
        raise ValueError("Two labels are equal, as 1 and True are. Write them as strings.")
    return texts


def _literal_values(hint: object) -> tuple[object, ...]:
    """Those of a `Literal`, or of a union of them."""
    parts = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else (hint,)
    if any(typing.get_origin(part) is not Literal for part in parts):
        return ()
    return tuple(value for part in parts for value in typing.get_args(part))


def reply_frame(
    tokenizer: PreTrainedTokenizerBase,
    template_kwargs: Mapping[str, Any],
    eos_ids: tuple[int, ...],
    opens: bool,
    may_replace: bool,
) -> Frame:
    """The frame that the chat template gives a reply. Unless the prompt `opens` one, the reply is under way."""
    template, vocabulary = ChatTemplate(tokenizer, template_kwargs), vocabulary_of(tokenizer)
    prompt = template.prompt() or ""
    before, _, after = (template.reply({"content": ANSWER}) or "").rpartition(ANSWER)
    asked, before = after_question(prompt), after_question(before)
    machine = ReasoningChoice("auto", tokenizer).begin(prompt.encode())
    if before.startswith(asked):
        lead = before.removeprefix(asked)
    else:  # the prompt may have opened reasoning, which the template leaves out of a finished reply
        lead = machine.closing(into_answer=True).decode() if machine is not None and machine.thinking else ""
    if template.text and vocabulary.strips_space and not before.endswith(" "):
        # Some SentencePiece tokenizers put a space after a special token.
        written = vocabulary.join(tokenizer(before + ANSWER, add_special_tokens=False)["input_ids"])
        lead += " " * (bool(before) and written.endswith(f" {ANSWER}".encode()))
    lead = lead if opens else ""
    following = vocabulary.encode(after.lstrip().encode(), vocabulary.special)
    end = following[0] if following and following[0] in {*vocabulary.special, *eos_ids} else eos_ids[0]
    # Tokenizers cut a run of whitespace by what follows it, so each run is tokenized with that.
    kept, tail = lead.rstrip(), []
    if kept and may_replace:
        backwards = reversed(vocabulary.encode(asked.encode(), vocabulary.special))
        tail = list(itertools.takewhile(lambda token: vocabulary[token].isspace(), backwards))[::-1]
    ids = vocabulary.encode(vocabulary.join(tail) + kept.encode(), vocabulary.special)
    return Frame(tuple(ids), lead.removeprefix(kept), end, replaced=len(tail))


def spell_labels(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], frame: Frame) -> list[tuple[int, ...]]:
    """Each label's tokens, with the one that ends the turn."""
    vocabulary = vocabulary_of(tokenizer)
    spelled: dict[tuple[int, ...], str] = {}
    for text in texts:
        if frame.is_target:  # tokenizers differ on whether a target has the decoder's start, and an end
            tokens = tokenizer(text_target=text)["input_ids"]
            tokens = tokens[tokens[:1] == [*frame.lead] :] + [frame.end] * (frame.end not in tokens[1:])
            whole = tokenizer.unk_token_id not in tokens
        else:
            data = (frame.space + text).encode()
            tokens = [*vocabulary.encode(data), frame.end]
            whole = vocabulary.join(tokens[:-1]) == data
        if not whole:
            raise ValueError(f"This tokenizer cannot spell the label {text!r}. Reword it.")
        if spelled.setdefault(tuple(tokens), text) != text:
            raise ValueError(f"The labels {spelled[tuple(tokens)]!r} and {text!r} have the same tokens. Reword one.")
    return list(spelled)
