"""Turn chats with images, audio or video into a model's inputs, through its processor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, ProcessorMixin

from hf_ext.extras import install_advice
from hf_ext.prompts.messages import Message, media_parts
from hf_ext.prompts.shield import EditedIds
from hf_ext.wording import about_prompt

# The attributes under which a processor keeps what reads each kind. It ignores a kind for which it has none.
_READERS = {
    "image": ("image_processor",),
    "audio": ("feature_extractor", "audio_processor"),
    "video": ("video_processor",),
}


@dataclass(frozen=True, eq=False)
class Media:
    """What it takes to compute a prompt's tensors when its batch runs. Those of a whole call might not fit in memory.

    Attributes:
        options: The keywords of `apply_chat_template`.
        rewrite: What to change in the ids that the processor gives, if anything.
    """

    processor: ProcessorMixin
    messages: list[Message]
    options: dict[str, Any]
    rewrite: Callable[[list[int]], EditedIds] | None = None

    @property
    def kinds(self) -> list[str]:
        """The type of each part that is not text."""
        return [part["type"] for part in media_parts(self.messages)]


def check_kinds(processor: ProcessorMixin, messages: list[Message], index: int) -> None:
    for kind in (part["type"] for part in media_parts(messages)):
        if all(getattr(processor, name, None) is None for name in _READERS[kind]):
            problem = f"{type(processor).__name__} takes no {kind}. Leave it out, or use a model that does."
            raise ValueError(about_prompt(index, problem))


def can_batch(first: Media | None, other: Media | None) -> bool:
    """Whether one call of the processor can prepare both prompts."""
    if first is None or other is None:
        return first is other
    can_pad = first.processor.tokenizer.pad_token_id is not None
    return can_pad and set(first.kinds) == set(other.kinds) and first.options == other.options


def process(batch: list[Media], padding_side: Literal["left", "right"] = "left") -> BatchFeature:
    """The processor's tensors for these chats. Only it knows how its model wants them padded and joined."""
    options = dict(batch[0].options)
    given = options.pop("processor_kwargs", None) or {}
    if len(batch) > 1:
        given = given | {"text_kwargs": given.get("text_kwargs", {}) | {"padding": True, "padding_side": padding_side}}
    try:
        inputs = batch[0].processor.apply_chat_template(
            [[dict(message) for message in media.messages] for media in batch],  # some processors edit them
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(given),
            **options,
        )
    except ImportError as error:
        raise ImportError(f"{str(error).strip()}\nFor image and audio files: {install_advice('media')}") from error
    if any(media.rewrite for media in batch):
        _rewrite_rows(inputs, batch, padding_side)
    return inputs


def _rewrite_rows(inputs: BatchFeature, batch: list[Media], padding_side: Literal["left", "right"]) -> None:
    """Every tensor with an entry for each token follows the ids."""
    ids = inputs["input_ids"]
    aligned = [
        name for name in inputs if name in ("attention_mask", "cross_attention_mask") or name.endswith("type_ids")
    ]
    rows: dict[str, list[torch.Tensor]] = {name: [] for name in ["input_ids", *aligned]}
    for row, media in enumerate(batch):
        real = inputs.get("attention_mask", torch.ones_like(ids))[row].bool()
        own = ids[row][real].tolist()
        new, origins = media.rewrite(own) if media.rewrite else (own, list(range(len(own))))
        rows["input_ids"].append(torch.tensor(new))
        for name in aligned:
            rows[name].append(torch.as_tensor(inputs[name][row])[real][origins])
    inputs.update({name: pad_sequence(own, True, 0, padding_side) for name, own in rows.items()})


def media_inputs(
    batch: list[Media],
    ids: torch.Tensor,
    mask: torch.Tensor,
    padding_side: Literal["left", "right"],
    dtype: torch.dtype,
) -> dict[str, Any]:
    """What `model.generate` needs besides these padded `ids` and their `mask`."""
    inputs = dict(process(batch, padding_side).to(device=ids.device, dtype=dtype))
    if hasattr(tokenizer := batch[0].processor.tokenizer, "backend_tokenizer"):
        tokenizer.backend_tokenizer.no_padding()  # a padded call leaves it on, and save_pretrained would keep that
    theirs = inputs.pop("input_ids")
    inputs.pop("attention_mask", None)
    if theirs.shape != ids.shape or (theirs != ids)[mask.bool()].any():
        raise ValueError(
            "The processor gave a prompt other tokens than when it first read it. "
            "Pass batch_size=1, and check that no file or URL changes during the call."
        )
    return inputs
