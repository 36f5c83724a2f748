"""Read a chat in transformers', OpenAI's or MCP's shape into plain, checked messages. The caller's are not changed."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

Message = dict[str, Any]
Part = dict[str, Any]

MEDIA_KINDS = ("image", "audio", "video")
_TEXT_TYPES = ("text", "input_text", "output_text")
# OpenAI's and vLLM's types of part. Each keeps its source under one of these names.
_MEDIA_TYPES = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_SOURCES = (*_MEDIA_TYPES, "url", "path", "base64", "data")
_MEDIA_FIELDS = (*MEDIA_KINDS, "images", "audios", "videos")


def is_message(value: object) -> bool:
    return "role" in value if isinstance(value, Mapping) else isinstance(value, BaseModel) and hasattr(value, "role")


def read_chat(chat: object) -> list[Message]:
    chat = _listed(chat)
    if not (isinstance(chat, list) and chat and all(map(is_message, chat))):
        raise TypeError('It must be a string, or a list of messages like {"role": ..., "content": ...}.')
    return [_message(_fields(message)) for message in chat]


def parts_of(message: Message) -> list[Part]:
    """A message's content if that is a list of parts. A tool's result may be any other JSON too."""
    content = message.get("content")
    return content if isinstance(content, list) and all(map(_is_part, content)) else []


def media_parts(messages: list[Message]) -> list[Part]:
    return [part for message in messages for part in parts_of(message) if _is_media(part)]


def texts_in(value: object) -> Iterator[str]:
    """The strings of a chat or of JSON-like data, keys included. The sources of media are none."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | BaseModel):
        fields = dict(value)
        if str(fields.get("type")) not in _MEDIA_TYPES or fields.keys().isdisjoint(_SOURCES):
            yield from texts_in([*fields, *fields.values()])
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        for inner in value:
            yield from texts_in(inner)


def _is_part(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _is_media(part: Part) -> bool:
    return part["type"] in MEDIA_KINDS and part["type"] in part


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple | np.ndarray) else value  # pandas reads lists as arrays


def _fields(value: Any) -> Any:
    """A dict or a client's object without its nulls. APIs and tables write those where templates expect no key."""
    if not isinstance(value, Mapping | BaseModel):
        return value
    return {name: field for name, field in dict(value).items() if field is not None}


def _message(message: Message) -> Message:
    if not isinstance(message.get("role"), str):
        raise TypeError('A message\'s "role" must be a string, such as "user".')
    if refusal := message.pop("refusal", None):  # what OpenAI's assistant said in place of an answer
        message["content"] = message.get("content") or refusal
    if calls := _listed(message.pop("tool_calls", None)):
        message["tool_calls"] = [_call(_fields(call)) for call in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in message:
        raise ValueError('A message has no "content".')
    for name in _MEDIA_FIELDS:
        if name in message:
            raise ValueError(
                f'A message has "{name}" beside its content, where no model would see it. '
                'Put it in "content", as a part like {"type": "image", "image": ...}.'
            )
    content = _listed(message.get("content"))
    if isinstance(content, Mapping) and str(content.get("type")) in (*_TEXT_TYPES, *_MEDIA_TYPES):
        content = [content]  # MCP's messages hold one part, without a list
    if isinstance(content, list) and message["role"] != "tool":
        message["content"] = [_part(_fields(part)) for part in content] or ""
    elif isinstance(content, list) and content and all(_has_known_type(_fields(part)) for part in content):
        message["content"] = [_part(_fields(part)) for part in content]
    return message


def _call(call: Any) -> dict[str, Any]:
    if isinstance(call, dict) and "function" in call:
        call["function"] = _fields(call["function"])
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise TypeError('A tool call must be like {"type": "function", "function": {"name": ..., "arguments": ...}}.')
    return call


def _has_known_type(part: Any) -> bool:
    if not _is_part(part):
        return False
    if part["type"] in _TEXT_TYPES:
        return "text" in part
    return part["type"] in _MEDIA_TYPES and not part.keys().isdisjoint(_SOURCES)


def _part(part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise TypeError(
            f'A message\'s content holds a {type(part).__name__}. Write it as {{"type": "image", "image": ...}}, '
            'or likewise for "audio" and "text".'
        )
    name = part.get("type") or next((name for name in (*_MEDIA_TYPES, "text") if name in part), None)
    if not isinstance(name, str):
        raise ValueError('Each part of a message\'s content needs a "type", such as "text" or "image".')
    if name == "refusal":
        name, part = "text", {"text": part.get("refusal")}
    if name in _TEXT_TYPES:
        if not isinstance(part.get("text"), str):
            raise TypeError('A text part needs a string in "text".')
        return part | {"type": "text"}
    if (kind := _MEDIA_TYPES.get(name)) is None:
        return part
    others = {key: value for key, value in part.items() if key not in _SOURCES}
    return others | {"type": kind, kind: _source(kind, part)}


def _source(kind: str, part: Mapping[str, Any]) -> Any:
    """The object, path, URL or data URI that transformers loads."""
    source = next((part[name] for name in _SOURCES if part.get(name) is not None), None)
    if source is None:
        raise ValueError(f'A part of type "{kind}" holds no {kind}. Give it under "{kind}", "path" or "url".')
    if isinstance(source, Mapping):
        return _source(kind, source)
    return os.fspath(source) if isinstance(source, os.PathLike) else source
