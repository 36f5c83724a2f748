"""One output to generate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_ext.kernels import NoiseRule
from hf_ext.options.controls import Controls
from hf_ext.options.settings import Settings
from hf_ext.prompts import Prompt
from hf_ext.watermark.scheme import Scheme


@dataclass(frozen=True, eq=False)
class Options:
    """Everything that applies to one prompt, already checked."""

    controls: Controls
    settings: Settings
    watermark: Scheme | None
    template_kwargs: Mapping[str, Any]
    logprobs: int | None = None  # how many alternatives, if tokens are to be scored
    show_schema: bool = False
    tokenizer: PreTrainedTokenizerBase = field(default=None, repr=False)  # with which a detector would read the output


@dataclass(frozen=True)
class Seed:
    """Decides an output's noise, wherever a watermark does not. Outputs that share a `value` differ in `label`."""

    value: int = field(repr=False)
    label: int


@dataclass(frozen=True, eq=False)
class Request:
    """`index` is the output's place in the result, and `position` its prompt's. `limit` counts new tokens.

    With `variety`, the watermark leaves the output's opening unmarked. With `notes_forced`, the completion says which
    of its tokens were forced. `part` tells apart the prompts of a request that has several, and so one `position`.
    """

    index: int
    position: int
    prompt: Prompt
    options: Options
    seed: Seed
    limit: int
    variety: bool = False
    notes_forced: bool = False
    part: int = 0

    @property
    def prompt_key(self) -> tuple[int, int]:
        """What the samples of one prompt share."""
        return self.position, self.part

    @property
    def decoder_text(self) -> bytes:
        """The text that the output continues. An encoder's input is no part of it."""
        options = self.options
        return b"" if options.settings.encoder_decoder else options.controls.vocabulary.join(self.prompt.ids)

    @property
    def begins_text(self) -> bool:
        """Whether the output is a text of its own, and does not continue one."""
        return self.prompt.begins_text or self.options.settings.encoder_decoder

    @property
    def minimum(self) -> int:
        """The fewest new tokens that the caller asked for."""
        settings = self.options.settings
        return settings.min_new_tokens or settings.min_length - settings.start(len(self.prompt.ids))

    def noise_rule(self, start: int) -> NoiseRule:
        """The rule for output that begins at index `start` of its row."""
        scheme = self.options.watermark
        return NoiseRule(self.seed.value, start) if scheme is None else scheme.noise_rule(self.seed.value, start)
