"""Take a JSON schema out of the wrappers that OpenAI's API puts around it.

JSON Schema ignores the keys that it does not know, so a wrapper read as a schema would allow any value.
"""

from collections.abc import Mapping
from typing import TypeGuard

_WRAPPER_TYPES = ("json_schema", "json_object", "function")
_CONTENTS = ("response_format", "format", "json_schema", "function", "schema", "parameters")
_WRAPPER_KEYS = {"type", "name", "description", "strict", *_CONTENTS}
_MOST_WRAPPERS = 4


def unwrap_schema(value: object) -> object:
    """The schema inside a response format or a function's description. Any other value is returned as it is."""
    for _ in range(_MOST_WRAPPERS):
        if not _is_wrapper(value):
            break
        inner = next((value[key] for key in _CONTENTS if isinstance(value.get(key), Mapping | bool)), None)
        if inner is None:
            value = {"type": "object"} if value.get("type") == "json_object" else value
            break
        value = inner
    return value


def is_plain_text(value: object) -> bool:
    """Whether this is the response format that asks for no grammar."""
    return isinstance(value, Mapping) and value == {"type": "text"}


def _is_wrapper(value: object) -> TypeGuard[Mapping[str, object]]:
    if not isinstance(value, Mapping) or not value.keys() <= _WRAPPER_KEYS:
        return False
    return "type" not in value or value["type"] in _WRAPPER_TYPES
