"""The object that both configures a watermark and detects it, and its logits processor."""

import dataclasses
import functools
import os
from typing import Any, NamedTuple, Self

from transformers import LogitsProcessor, PreTrainedModel
from transformers.generation.configuration_utils import BaseWatermarkingConfig

from hf_ext.frame import saving_training_arguments
from hf_ext.tokens.chats import TokenizerOrProcessor, tokenizer_of
from hf_ext.watermark.detection import THRESHOLD, Detection, detect, locate
from hf_ext.watermark.key_groups import group_keys
from hf_ext.watermark.keys import check_key, create_key_file, key_check, labelled_key, read_key_file
from hf_ext.watermark.picker import Picker
from hf_ext.watermark.reading import JudgedPrompt, TextOrIds
from hf_ext.watermark.scheme import Scheme, Variety
from hf_ext.watermark.spans import Span

_SETTINGS = tuple(field.name for field in dataclasses.fields(Scheme) if field.name != "key")


class _KeyFile(NamedTuple):
    """What a pickle holds in place of a key."""

    path: str
    check: str


class GumbelWatermark(BaseWatermarkingConfig):
    """A Gumbel-max watermark that vLLM can read and write too. It is immutable.

    Pass it to `model.generate` as `watermarking_config=`, or wrap it in `GumbelLogitsProcessor`.
    The method is from Aaronson and Kirchner, "Watermarking GPT outputs" (2023), and variety from Christ, Gunn and
    Zamir, "Undetectable watermarks for language models" (2024).

    Args:
        key: A secret integer from 0 to 2**64 - 1. There is no default.
        algorithm: `"gumbel"`, or `"dual_key_gumbel"`, which marks each token with one of two derived keys.
        key_file: A file holding the key, in place of `key`. It is read once.
        alpha: The share of tokens that `"dual_key_gumbel"` marks with its second key.
        context_width: How many preceding tokens seed each pick.
        deduplicate_contexts: Where a repeated context, which is left unmarked, is looked for: in the output
            (`"single_turn"`), in the prompt too (`"all"`), or nowhere (`"none"`).
        deduplicate_contexts_max_history: How many positions back to look, or `None` for all.
        prf: `"philox"`, the only choice. It is not cryptographic.
        allow_target_only_watermarking: Permit an assistant model with another tokenizer.
        variety: Leave each output's opening unmarked, so that samples of one prompt differ. `"auto"` does so unless
            `prompt_length=` shows that the output has already begun. `False` marks a few more tokens.
        enforce: vLLM's setting against requests that opt out. Here no request can, whatever its value.

    Example:
        >>> from hf_ext import GumbelWatermark, generate
        >>> mark = GumbelWatermark(8_675_309)  # keep a real key in a file: key_file=
        >>> [story] = generate(model, tokenizer, "Once upon a time", watermark=mark, max_new_tokens=40)
        >>> mark.detect(story.content, tokenizer).is_watermarked
        True
    """

    # Slots keep the key out of `__dict__`, which transformers prints and saves.
    __slots__ = ("_key_file", "_labels", "_scheme")
    _key_file: _KeyFile | None
    _labels: tuple[str, ...]  # those that lead from the file's key to this one
    _scheme: Scheme

    supports_speculative_decoding = True

    def __init__(
        self,
        key: int | None = None,
        algorithm: str = "gumbel",
        *,
        key_file: str | os.PathLike[str] | None = None,
        alpha: float = 0.1,
        context_width: int = 4,
        deduplicate_contexts: str = "single_turn",
        deduplicate_contexts_max_history: int | None = 8192,
        prf: str = "philox",
        allow_target_only_watermarking: bool = False,
        variety: Variety = "auto",
        enforce: bool = False,
    ) -> None:
        try:
            if (key is None) == (key_file is None):
                raise ValueError("Give exactly one of key and key_file. `hf-ext keygen PATH` creates a key file.")
            key = check_key(key) if key_file is None else read_key_file(key_file)
        except (TypeError, ValueError) as error:
            key = key_file = None  # a traceback may show the variables of this frame, and of those below it
            raise error.with_traceback(None) from None
        scheme = Scheme(
            key,
            algorithm,
            alpha,
            context_width,
            deduplicate_contexts,
            deduplicate_contexts_max_history,
            prf,
            allow_target_only_watermarking,
            variety,
            enforce,
        )
        path = None if key_file is None else os.path.abspath(key_file)
        self._fill(scheme, None if path is None else _KeyFile(path, key_check(key, os.fsdecode(path))), ())

    def _fill(self, scheme: Scheme, key_file: _KeyFile | None, labels: tuple[str, ...]) -> None:
        for name, value in (("_scheme", scheme), ("_key_file", key_file), ("_labels", labels)):
            object.__setattr__(self, name, value)

    def derive(self, label: str) -> "GumbelWatermark":
        """A watermark with the same settings, and an independent key that follows from this key and `label`.

        Give each customer or period a label, and store only the master key. A derived key reveals neither the master
        nor another label's key.
        """
        derived = object.__new__(GumbelWatermark)
        scheme = self._scheme.with_key(labelled_key(self._scheme.key, label))
        derived._fill(scheme, self._key_file, (*self._labels, label))
        return derived

    def write_key_file(self, path: str | os.PathLike[str]) -> None:
        """Write the key, without the settings, to a new file that only you can read. vLLM reads it too.

        Raises:
            FileExistsError: a key is never overwritten.
        """
        create_key_file(path, self._scheme.key)

    def detect(
        self,
        text_or_ids: TextOrIds,
        tokenizer: TokenizerOrProcessor | None = None,
        *,
        model: PreTrainedModel | None = None,
        prompt: JudgedPrompt | None = None,
        p_value_threshold: float = THRESHOLD,
    ) -> Detection:
        """Test one text, or one sequence of ids, for this watermark. Leave the prompt out of it.

        Text needs the `tokenizer` it was generated with. Pass it as you received it: stripped Markdown, new line
        breaks and the like are undone. With a tokenizer, padding, JSON's syntax and stock text are not scored.
        Ids alone get vLLM's score. With a `model` that shares the tokenizer, far less text is needed,
        at the cost of a forward pass for each reading.
        A poor model loses power, but the p-value stays right.
        Less still is needed if the model is also given the `prompt`: a chat, raw text or ids, as for `generate()`.
        """
        groups = group_keys({None: self._scheme})
        return detect(groups, text_or_ids, tokenizer_of(tokenizer), model, prompt, p_value_threshold)

    def locate(
        self,
        text_or_ids: TextOrIds,
        tokenizer: TokenizerOrProcessor | None = None,
        *,
        model: PreTrainedModel | None = None,
        p_value_threshold: float = THRESHOLD,
    ) -> list[Span]:
        """Find the marked passages of a longer document, in order. The arguments are those of `detect`.

        An unmarked document of any length gives a span with a chance of at most `p_value_threshold`.
        """
        return locate(group_keys({None: self._scheme}), text_or_ids, tokenizer_of(tokenizer), model, p_value_threshold)

    def validate(self) -> None:
        """Called by transformers. The constructor has checked everything."""

    def construct_processor(self, vocab_size: int, device: object = None) -> LogitsProcessor:
        """Called by transformers for `watermarking_config=`."""
        if device is None:
            raise ValueError(
                "Continuous batching hides each request's earlier tokens from a watermarking_config. "
                "Use hf_ext.generate(..., continuous_batching_config=...)."
            )
        return Picker(self._scheme)

    def to_dict(self) -> None:
        """Called by transformers when saving. A dictionary would reload as its own watermark, so give none."""

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self._scheme, name) for name in _SETTINGS}

    def __getattr__(self, name: str) -> Any:
        if name not in _SETTINGS:
            raise AttributeError(f"GumbelWatermark has no attribute {name!r}.")
        return getattr(self._scheme, name)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A GumbelWatermark is immutable. Build a new one.")

    def __repr__(self) -> str:
        if not hasattr(self, "_scheme"):  # as in a traceback from the constructor
            return "GumbelWatermark(<not built>)"
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"GumbelWatermark(<secret key>, {settings})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GumbelWatermark) and self._scheme == other._scheme

    def __hash__(self) -> int:
        return hash(tuple(self._settings().values()))  # Python's hash of the key would give it away

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        if self._key_file is None and saving_training_arguments():
            # An error would lose the checkpoint. This is no watermark, so generating with it fails.
            return str, ("The key of this GumbelWatermark was not saved. Pass the watermark again.",)
        if self._key_file is None:
            raise TypeError("Pickling would save the key. Build the GumbelWatermark with key_file= instead.")
        return _unpickle, (self._key_file.path, self._labels, self._settings(), self._key_file.check)


def _unpickle(
    key_file: str, labels: tuple[str, ...], settings: dict[str, Any], check: str | None = None
) -> GumbelWatermark:
    """The pickles of earlier releases have no `check`."""
    master = GumbelWatermark(key_file=key_file, **settings)
    if check is not None and master._key_file != (key_file, check):
        raise ValueError(
            f"{key_file} holds another key than when this watermark was pickled. Put the old key file back, "
            "or build a new GumbelWatermark."
        )
    return functools.reduce(GumbelWatermark.derive, labels, master)


def scheme_of(mark: object) -> Scheme:
    if not isinstance(mark, GumbelWatermark):
        raise TypeError(f"Expected a GumbelWatermark, got {type(mark).__name__}. Use GumbelWatermark(key).")
    return mark._scheme
