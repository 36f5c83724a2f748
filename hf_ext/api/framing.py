"""Read a prompt whose answer is given, and not generated."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from hf_ext.api.request_dicts import split_request
from hf_ext.options.settings import context_length
from hf_ext.prompts import Prompt, PromptEncoder
from hf_ext.prompts.labels import Frame, reply_frame
from hf_ext.tokens import model_eos_ids
from hf_ext.tokens.chats import TokenizerOrProcessor, tokenizer_of
from hf_ext.wording import Term, Wording, about_prompt, prompt_at


class Framer:
    """Serves one call of the function named `caller`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: TokenizerOrProcessor,
        template_kwargs: Mapping[str, Any] | None,
        caller: str,
    ) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"Expected a loaded model that can generate, got {type(model).__name__}.")
        self._model, self._template_kwargs = model, template_kwargs or {}
        self._caller = Term(f"{caller}()", f"hf-ext {caller}")
        self._encoder, self._eos_ids = PromptEncoder(tokenizer), model_eos_ids(model, tokenizer_of(tokenizer))
        if not self._eos_ids:
            raise ValueError("A label ends with an EOS token, and this model has none. Set eos_token_id in its config.")
        self._chat_frame = functools.cache(
            functools.partial(reply_frame, tokenizer_of(tokenizer), self._template_kwargs, self._eos_ids)
        )

    def read(self, item: object, position: int) -> tuple[Prompt, Frame]:
        try:
            (given, *others), options = split_request(item, self._model)
        except (ValueError, TypeError) as error:
            raise type(error)(about_prompt(position, error)) from error
        if others:
            advice = ". Give each its own place."
            raise ValueError(about_prompt(position, "a list of prompts does not apply to ", self._caller, advice))
        if options:
            raise ValueError(
                about_prompt(position, f"{next(iter(options))} does not apply to ", self._caller, ". Leave it out.")
            )
        prompt, config = self._encoder.encode(given, position, None, self._template_kwargs), self._model.config
        is_raw = isinstance(given, str | Prompt)
        frame = (
            Frame((), "", self._eos_ids[0]) if is_raw else self._chat_frame(prompt.begins_text, prompt.media is None)
        )
        prompt = replace(prompt, ids=frame.after(prompt.ids))
        if config.is_encoder_decoder:
            frame = Frame((self._decoder_start(),), "", frame.end, is_target=True)
        return prompt, frame

    def check_length(self, position: int, prompt: Prompt, frame: Frame, longest: int, what: str) -> None:
        """The last of an answer's tokens is never fed."""
        needed = max(len(prompt.ids), longest) if frame.is_target else len(prompt.ids) + len(frame.lead) + longest - 1
        if needed > (context := context_length(self._model.config.get_text_config())):
            problem = f" and {what} need {needed} tokens, but the model's context has {context}. Shorten the prompt."
            raise ValueError(Wording(prompt_at(position), problem))

    def _decoder_start(self) -> int:
        config = self._model.generation_config
        return config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
