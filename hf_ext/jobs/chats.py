"""From what a row asks to a prompt, as `generate()` takes one."""

from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
RowPrompt = str | list[Message] | dict[str, Any]  # raw text, a chat or a request

_ROLES = ("system", "developer", "user", "assistant", "tool")


def as_prompt(
    asked: str | list[Message], system: str | None, raw: bool, images: Sequence[str] = ()
) -> str | list[Message]:
    """Apply --system and --raw to a text or a chat. Images go before the text of the last user's message."""
    if raw:
        if not isinstance(asked, str):
            raise ValueError('"messages" needs the chat template, which --raw turns off.')
        return asked
    chat: list[Message] = [{"role": "user", "content": asked}] if isinstance(asked, str) else list(asked)
    if images:
        last = max((i for i, message in enumerate(chat) if message["role"] == "user"), default=None)
        if last is None:
            raise ValueError("The row has an image, and no user's message to put it in.")
        content = chat[last]["content"]
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        chat[last] = chat[last] | {"content": [*({"type": "image", "image": image} for image in images), *parts]}
    if system is None:
        return chat
    if chat[0]["role"] == "system":
        raise ValueError("The row has a system message, and --system gives another. Keep one of them.")
    return [{"role": "system", "content": system}, *chat]


def read_messages(value: object) -> list[Message]:
    """Check a row's chat."""
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        raise ValueError(
            '"messages" must be a list of objects whose "role" and "content" are strings. '
            'The content may also be a list of parts, like {"type": "text", "text": "Hello"}.'
        )
    for message in value:
        if message["role"] not in _ROLES:  # many templates leave such a message out without a word
            raise ValueError(f"Unknown role {message['role'][:40]!r}. Use one of: {', '.join(_ROLES)}.")
    return value


def _is_message(value: object) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    content = value.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) for part in content)
    return isinstance(content, str) or (content is None and bool(value.get("tool_calls")))
