"""The fields that a client may send. No other field, and no other kind of part, gets past these models."""

import base64
import io
import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hf_ext.api.openai_fields import IDLE_FIELDS
from hf_ext.extras import import_extra
from hf_ext.server.errors import Refusal

MOST_OUTPUTS = 128  # of one request
_MOST_GRAMMAR_BYTES = 256 << 10  # of `response_format`, and of `tools`
_MOST_PIXELS = 50_000_000  # of all of a request's images

_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Json = dict[str, Any]


class Message(BaseModel):
    """Clients send a reply back with whatever else they have noted on it, so unknown keys are dropped."""

    model_config = ConfigDict(strict=True)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Json] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Json] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MOST_OUTPUTS)] | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | list[str] | None = None
    response_format: _Json | None = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    tools: list[_Json] | None = None
    tool_choice: str | _Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None


class TextBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None


_B = TypeVar("_B", bound=Body)


def read_body(kind: type[_B], data: bytes) -> _B:
    try:
        body = kind.model_validate_json(data)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        name = str(problem["loc"][0]) if problem["loc"] else None
        place = ".".join(map(str, problem["loc"])) if name == "messages" else name or "The body"
        raise Refusal(f"{place}: {problem['msg']}.", name) from None
    for name in (body.model_extra or {}).keys() - IDLE_FIELDS:
        raise Refusal(f"This endpoint has no field {name[:80]!r}. Leave it out.", name[:80], code="unknown_parameter")
    for name in ("response_format", "tools"):
        if len(json.dumps(getattr(body, name, None))) > _MOST_GRAMMAR_BYTES:
            raise Refusal(f"{name} is past the limit of {_MOST_GRAMMAR_BYTES:,} bytes. Shorten it.", name)
    return body


def read_messages(messages: list[Message], reasoning_field: str | None) -> list[_Json]:
    """With their images decoded, so that nothing later can take one for a path or a URL."""
    chat, pixels = [], 0
    for message in messages:
        fields = message.model_dump(exclude_none=True, exclude={"reasoning", "reasoning_content"})
        if reasoning := message.reasoning or message.reasoning_content:
            fields["reasoning_content"] = fields[reasoning_field or "reasoning_content"] = reasoning
        if isinstance(message.content, list):
            fields["content"] = [_part(part) for part in message.content]
            for image in (part["image"] for part in fields["content"] if "image" in part):
                if (pixels := pixels + image.width * image.height) > _MOST_PIXELS:
                    raise Refusal(f"The images are past the limit of {_MOST_PIXELS:,} pixels.", "messages")
        chat.append(fields if message.tool_calls else {"content": ""} | fields)
    return chat


def _part(part: _Json) -> _Json:
    kind = part.get("type")
    if kind in ("text", "refusal") and isinstance(part.get(kind), str):
        return {"type": "text", "text": part[kind]}
    url = source.get("url") if isinstance(source := part.get("image_url"), dict) else source
    if kind != "image_url" or not isinstance(url, str):
        raise Refusal(f"A part of messages must be text, or an image_url. Got the type {kind!r:.40}.", "messages")
    header, _, data = url.partition(",")
    if not (header.startswith("data:image/") and header.endswith(";base64")):
        raise Refusal("An image in messages must be a data URL, such as data:image/png;base64,…", "messages")
    images = import_extra("PIL.Image", "media", "An image")
    try:
        image = images.open(io.BytesIO(base64.b64decode(data)), formats=["PNG", "JPEG", "WEBP", "GIF"])
    except (ValueError, OSError, images.DecompressionBombError):
        raise Refusal(
            "An image in messages is no PNG, JPEG, WebP or GIF in base64, or is too large.", "messages"
        ) from None
    return {"type": "image", "image": image}
