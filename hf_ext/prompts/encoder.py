"""Encode one prompt: raw text, or a chat through its template."""

import contextlib
import functools
import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hf_ext.prompts.history import PROBE_TOOL, HistoryShaper
from hf_ext.prompts.media import Media, check_kinds, process
from hf_ext.prompts.messages import Message, media_parts, parts_of, read_chat, texts_in
from hf_ext.prompts.prefill import opened_tag, without_empty_block
from hf_ext.prompts.shield import EditedIds, Shield, is_covered
from hf_ext.tokens import vocabulary_of
from hf_ext.tokens.chats import (
    TokenizerOrProcessor,
    chat_ids,
    chat_text,
    is_processor,
    renders_in_code,
    takes_chats,
    tokenizer_of,
)
from hf_ext.wording import Term, Wording, about_prompt, prompt_at

MAX_CHARACTERS = 2**23  # about two million tokens; a tokenizer needs over 100 bytes of memory for each
_PASS_RAW = Term("Pass raw text instead.", "Pass --raw.")
_NO_PROCESSOR = Term(
    "a tokenizer would drop. Pass the processor in its place: AutoProcessor.from_pretrained(...).",
    "this --model does not take.",
)


@dataclass(frozen=True)
class Prompt:
    """With `media`, the ids hold placeholders, which are alike for different images."""

    ids: list[int]
    begins_text: bool  # whether it asks for a new reply, and not for more of a text
    media: Media | None = None


class PromptEncoder:
    """Serves one call, with its tokenizer or processor."""

    def __init__(self, tokenizer_or_processor: TokenizerOrProcessor) -> None:
        self._processor = tokenizer_or_processor if is_processor(tokenizer_or_processor) else None
        self._tokenizer = tokenizer_of(tokenizer_or_processor)
        self._shields: dict[str | None, Shield] = {}
        self._shapers: dict[tuple[str | None, bool], HistoryShaper] = {}

    def encode(
        self,
        prompt: object,
        index: int,
        tools: list[Any] | None,
        template_kwargs: Mapping[str, Any],
        instruction: str = "",
    ) -> Prompt:
        """An `instruction` goes early, so that prompts still share their prefix."""
        if isinstance(prompt, Prompt):
            if instruction:
                raise ValueError(about_prompt(index, 'show_schema cannot add to "input_ids". Pass text or messages.'))
            return prompt
        if (size := sum(map(len, texts_in([prompt, tools, instruction])))) > MAX_CHARACTERS:
            problem = f" has {size:,} characters, past the limit of {MAX_CHARACTERS:,}. Split it."
            raise ValueError(Wording(prompt_at(index), problem))
        if not isinstance(prompt, str):
            encoded = self._encode_chat(prompt, index, tools, template_kwargs, instruction)
        else:
            if template_kwargs:
                warnings.warn(
                    "chat_template_kwargs does not apply to a string, which is raw text. Pass messages.", stacklevel=2
                )
            shield, lead = self.shield(), f"{instruction}\n\n" if instruction else ""
            text = shield.cover(lead) + shield.cover_raw(prompt)
            ids = self._tokenize(text, index, add_special_tokens=True)
            encoded = Prompt(ids if text == lead + prompt else shield.uncover(ids).ids, begins_text=False)
        if not encoded.ids:
            raise ValueError(Wording(prompt_at(index), " is empty. Give the model at least one token."))
        return encoded

    def source_of(self, prompt: object) -> str:
        """What the quotes in an answer to this prompt are spans of: raw text, or the last user message."""
        if isinstance(prompt, Prompt):
            return self._tokenizer.decode(prompt.ids, skip_special_tokens=True)
        if isinstance(prompt, str):
            return prompt
        last: Message = next((message for message in reversed(read_chat(prompt)) if message["role"] == "user"), {})
        if isinstance(content := last.get("content"), str):
            return content
        return "\n".join(part["text"] for part in parts_of(last) if part["type"] == "text")

    def _tokenize(self, text: str, index: int, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            problem = f" holds half a surrogate pair at {error.start}. Remove it."
            raise ValueError(Wording(prompt_at(index), problem)) from None
        return self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def _encode_chat(
        self, chat: object, index: int, tools: list[Any] | None, given: Mapping[str, Any], instruction: str
    ) -> Prompt:
        template = given.get("chat_template")
        if tools and (template or takes_chats(self._tokenizer)) and not self._shaper(template, True).shows_tools:
            described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            instruction = f"{instruction}\n\nYou can call these tools:\n{described}".lstrip()
        read, shield = self._read(chat, index, bool(tools), template, instruction), self.shield(template)
        prefilled = read[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled, "tools": tools, **given}
        options |= {name: shield.cover(options[name]) for name in ("tools", "documents") if options.get(name)}
        messages, tag = shield.cover_chat(read), opened_tag(read[-1]) if prefilled else ""
        rewrite = functools.partial(self._rewrite, shield, tag) if tag or is_covered([messages, options]) else None
        in_code, media = renders_in_code(self._tokenizer), None
        if media_parts(messages) or (self._processor is not None and not in_code):
            ids, media = self._process(Media(self._processor, messages, options, rewrite), index)
            return Prompt(ids, begins_text=not prefilled, media=media)
        if in_code:
            with _blaming("The chat template", index):
                ids = chat_ids(self._tokenizer, messages, **options)
        else:
            ids = self._tokenize(self._render(messages, index, options), index, add_special_tokens=False)
        return Prompt(ids if rewrite is None else rewrite(ids).ids, begins_text=not prefilled)

    def shield(self, template: str | None = None) -> Shield:
        if template not in self._shields:
            self._shields[template] = Shield(self._tokenizer, self._processor, template or "")
        return self._shields[template]

    def _rewrite(self, shield: Shield, opened: str, ids: list[int]) -> EditedIds:
        prompt = shield.uncover(ids)
        return without_empty_block(vocabulary_of(self._tokenizer), prompt, opened) if opened else prompt

    def _read(self, chat: object, index: int, has_tools: bool, template: str | None, instruction: str) -> list[Message]:
        try:
            messages = read_chat(chat)
            if (parts := media_parts(messages)) and self._processor is None:
                raise ValueError(Wording(f"It has a part of type {parts[0]['type']!r}, which ", _NO_PROCESSOR))
            if not template and not takes_chats(self._tokenizer):
                raise ValueError(Wording("It is a chat, but this tokenizer has no chat template. ", _PASS_RAW))
            shaper = self._shaper(template, has_tools)
            shaped = shaper.shape(messages)
            shaper.check_shown(shaped)
            return shaper.shape(shaper.instructed(messages, instruction)) if instruction else shaped
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(about_prompt(index, error)) from None

    def _shaper(self, template: str | None, has_tools: bool) -> HistoryShaper:
        """A tokenizer may have several named templates, and one of them for chats with tools."""
        if (template, has_tools) not in self._shapers:
            tokenizer, tools = self._tokenizer, [PROBE_TOOL] if has_tools else None
            chosen: dict[str, Any] = {"chat_template": template} if template else {}
            render = functools.partial(chat_text, tokenizer, tools=tools, add_generation_prompt=True, **chosen)
            source = tokenizer.get_chat_template(template, tools) if tokenizer.chat_template else template
            self._shapers[template, has_tools] = HistoryShaper(render, source)
        return self._shapers[template, has_tools]

    def _render(self, messages: list[Message], index: int, options: dict[str, Any]) -> str:
        with _blaming("The chat template", index):
            return chat_text(self._tokenizer, messages, **options)

    def _process(self, media: Media, index: int) -> tuple[list[int], Media | None]:
        """A processor has its own rule for BOS, so it also encodes the chats that have no media."""
        messages, options = media.messages, media.options
        check_kinds(self._processor, messages, index)
        if not renders_in_code(self._tokenizer):
            self._check_shown(messages, index, options)
            if not isinstance(media.processor.chat_template, str):  # it has none, or would not pick the one for tools
                template = self._tokenizer.get_chat_template(options.get("chat_template"), options["tools"])
                media = replace(media, options=options | {"chat_template": template})
        with _blaming("The processor", index):
            ids = process([media])["input_ids"][0].tolist()
        return ids, media if media.kinds else None

    def _check_shown(self, messages: list[Message], index: int, options: dict[str, Any]) -> None:
        """Many templates skip the media of some roles. Such a part can be taken out without changing the prompt."""
        whole, blank = self._render(messages, index, options), {"type": "text", "text": ""}
        for position, message in enumerate(messages):
            for part in media_parts([message]):
                without = message | {"content": [blank if other is part else other for other in parts_of(message)]}
                if self._render([*messages[:position], without, *messages[position + 1 :]], index, options) == whole:
                    problem = (
                        f"The chat template leaves out the {part['type']} of message {position} ({message['role']}). "
                        "Put it in a user's message, and check that the model takes it."
                    )
                    raise ValueError(about_prompt(index, problem))


@contextlib.contextmanager
def _blaming(culprit: str, index: int) -> Iterator[None]:
    """Templates and decoders of files raise many types, and some quote a whole encoded file."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        prompt = Term(f"prompt {index}", "the prompt", "the prompt")
        raise ValueError(Wording(f"{culprit} rejects ", prompt, f": {error!s:.500}")) from error
