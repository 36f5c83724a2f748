"""What the running `generate()` call knows and does not tell its plug-ins.

transformers says neither where the prompt ends nor that a new call has begun, and token ids cannot tell:
a prompt equal to the last output looks like the next step. So we read the frame of `generate()` itself.
Its variable names are private, and only this module reads them.
"""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from transformers import GenerationMixin, LogitsProcessor
from transformers.generation import BaseStreamer

from hf_ext.checks import check_count
from hf_ext.tokens import as_ids, model_eos_ids

T = TypeVar("T")

# Matched by code object, because PEFT, users and we all have functions named `generate`.
_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__


@dataclass(eq=False)
class Call:
    """One run of `generate()`, or a user's own loop. It owns all state that plug-ins keep."""

    prompt_length: int
    own_loop: bool = True
    num_prompts: int | None = None  # None in a user's own loop, where each row is a prompt
    eos_ids: tuple[int, ...] = ()  # those that end this call
    model_eos_ids: tuple[int, ...] = ()
    pad_id: int | None = None
    max_length: int | None = None  # prompt included
    min_length: int = 0  # prompt included; it follows `min_new_tokens` too
    greedy: bool = False
    num_beams: int = 1
    output_scores: bool = False
    foreign_assistant: bool = False
    appends_only: bool = False  # rows keep their places and never rewind
    streamer: BaseStreamer | None = None
    assisted: bool = False
    user_cache: bool = False
    synced_gpus: bool | None = None  # as passed; transformers turns None into True for sharded weights
    _states: dict[object, Any] = field(default_factory=dict, repr=False)

    def state(self, owner: object, create: Callable[[], T]) -> T:
        """Return what `owner` keeps for this call, creating it on first use."""
        if owner not in self._states:
            self._states[owner] = create()
        return self._states[owner]

    def copies(self, rows: int) -> int:
        """How many adjacent rows belong to one prompt. Beam search shows criteria more than processors."""
        if self.num_prompts is None:
            return 1
        if rows % self.num_prompts:
            raise ValueError(
                f"Got {rows} rows in a generate() call with {self.num_prompts} prompts. "
                "Give the plug-in the whole batch."
            )
        return rows // self.num_prompts


class Running(NamedTuple):
    """A call and its own lists of logits processors, which the user never sees."""

    call: Call
    processors: list[LogitsProcessor]
    draft_processors: list[LogitsProcessor] | None  # set while an assistant model is drafting

    @property
    def foreign_draft(self) -> bool:
        """Whether the ids now on show come from an assistant with another tokenizer."""
        return self.draft_processors is not None and self.call.foreign_assistant


class UnreadableCall(RuntimeError):
    """`generate()` is running, but its frame lacks what we need."""


def running() -> Running | None:
    """Find the innermost `generate()` of this thread that is not an assistant's."""
    draft_processors = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _GENERATE:
            names = frame.f_locals
            try:
                processors = names["prepared_logits_processor"]
                if not names["generation_config"].is_assistant:
                    if not hasattr(processors, "_hf_ext_call"):
                        processors._hf_ext_call = _read(names)  # the list lives exactly as long as the call
                    return Running(processors._hf_ext_call, processors, draft_processors)
            except (KeyError, AttributeError) as error:
                raise UnreadableCall(
                    f"hf_ext cannot read this generate() call (missing: {error}). Either a custom_generate "
                    f"repository runs it, or transformers {transformers.__version__} has changed. "
                    "Pass prompt_length= to the plug-in, or use transformers 5.17 to 5.27."
                ) from None
            draft_processors = processors
        frame = frame.f_back
    return None


def processors_left_behind() -> list[Any]:
    """The `logits_processor=` of a `generate()` in this thread that is handing its prompts to continuous batching."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code is _GENERATE)
    names = next((frame.f_locals for frame in frames), {})
    is_paged = names.get("kwargs", {}).get("cache_implementation") == "paged"
    return list(names.get("logits_processor") or ()) if is_paged else []


def saving_training_arguments() -> bool:
    """Whether this thread is in `torch.save(training_arguments)`, as a `Trainer` is at each checkpoint."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    saved = (frame.f_locals.get("obj") for frame in frames if frame.f_code is torch.serialization.save.__code__)
    return any(isinstance(value, transformers.TrainingArguments) for value in saved)


def _read(names: dict[str, Any]) -> Call:
    config = names["generation_config"]
    mode = names["generation_mode"]
    pad_ids = as_ids(config._pad_token_tensor)
    return Call(
        prompt_length=names["input_ids_length"],
        own_loop=False,
        num_prompts=names["batch_size"],
        eos_ids=as_ids(config._eos_token_tensor),
        model_eos_ids=model_eos_ids(names["self"]),
        pad_id=pad_ids[0] if pad_ids else None,
        max_length=config.max_length,
        min_length=config.min_length or 0,
        greedy=not config.do_sample or config.top_k == 1,
        num_beams=config.num_beams or 1,
        output_scores=bool(config.output_scores),
        foreign_assistant=names["generation_mode_kwargs"].get("assistant_tokenizer") is not None,
        appends_only=mode in ("greedy_search", "sample") and names["custom_generate"] is None,
        streamer=names["streamer"],
        assisted=mode == "assisted_generation",
        user_cache=any(getattr(value, "_is_user_defined", False) for value in names["model_kwargs"].values()),
        synced_gpus=names["synced_gpus"],
    )


class CallFinder:
    """Finds one plug-in's call, and where the output begins in it."""

    def __init__(self, plugin: str, prompt_length: int | None) -> None:
        if prompt_length is not None:
            check_count("prompt_length", prompt_length)
        self._plugin = plugin
        self.prompt_length = prompt_length
        self._own_loops: dict[int, Call] = {}

    def find(self, input_ids: torch.Tensor) -> Running:
        """Return the running call. Outside `generate()`, that is this thread's own loop."""
        if input_ids.dim() != 2:
            raise ValueError(
                f"{self._plugin} needs input_ids of shape (rows, length), got {tuple(input_ids.shape)}. "
                "Continuous batching shows only each request's last token: "
                "use hf_ext.generate(..., continuous_batching_config=...)."
            )
        try:
            found = running()
        except UnreadableCall:
            if self.prompt_length is None:
                raise
            found = None
        if found is None:
            if self.prompt_length is None:
                raise ValueError(
                    f"{self._plugin} was called outside model.generate(), so it cannot tell where the "
                    "output begins. Pass prompt_length=input_ids.shape[1] when you build it."
                )
            call = self._own_loops.setdefault(threading.get_ident(), Call(self.prompt_length))
            found = Running(call, [], None)
        if self.start(found.call) > input_ids.shape[1] and not found.foreign_draft:
            raise ValueError(
                f"prompt_length={self.prompt_length} is longer than the {input_ids.shape[1]} tokens given. "
                "Pass the padded width of the prompt."
            )
        return found

    def start(self, call: Call) -> int:
        """The index of the first output token."""
        return call.prompt_length if self.prompt_length is None else self.prompt_length
