"""Schemas for Python types. Where pydantic's own would admit JSON that it then rejects, these are tighter."""

import re
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema import formats
from hf_ext.grammar.schema.patterns import DIALECT_KEYWORD

Json = dict[str, Any]

_KEYS = {"integer": r"^(0|-?[1-9]\d{0,17})$", "number": r"^-?(0|[1-9]\d*)(\.\d+)?$", "boolean": "^(true|false)$"}
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")


class _Generator(GenerateJsonSchema):
    def sort(self, value: Json, parent_key: str | None = None) -> Json:
        return value

    def model_schema(self, schema: Any) -> Json:
        found = super().model_schema(schema)
        return found if schema.get("root_model") else _closed(found)

    def dataclass_schema(self, schema: Any) -> Json:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> Json:
        return _closed(super().typed_dict_schema(schema))

    def tagged_union_schema(self, schema: Any) -> Json:
        found = super().tagged_union_schema(schema)
        tag = found.pop("discriminator", {}).get("propertyName")
        # The tag picks the branch, so it is needed even where it has a default.
        return {"anyOf": found.pop("oneOf"), **found, **({"required": [tag]} if tag else {})}

    def str_schema(self, schema: Any) -> Json:
        found, pattern = super().str_schema(schema), schema.get("pattern")
        if isinstance(pattern, re.Pattern):
            flags = "".join(letter for letter, flag in _FLAGS.items() if pattern.flags & flag)
            found |= {"pattern": f"(?{flags})" * bool(flags) + pattern.pattern, DIALECT_KEYWORD: "python-re"}
        elif pattern is not None:
            found[DIALECT_KEYWORD] = schema.get("regex_engine") or self._config.regex_engine
        return found

    def dict_schema(self, schema: Any) -> Json:
        found = super().dict_schema(schema)
        keys = self.resolve_ref_schema(self.generate_inner(schema["keys_schema"])) if "keys_schema" in schema else {}
        if "patternProperties" in found:
            found |= {"additionalProperties": False, DIALECT_KEYWORD: keys.get(DIALECT_KEYWORD, "ecma-262")}
        if "enum" in keys or "const" in keys:  # JSON keys are strings, whatever they stand for
            found["propertyNames"] = {"enum": [str(key) for key in keys.get("enum", [keys.get("const")])]}
        elif keys.get("type") in _KEYS:
            found["propertyNames"] = {"pattern": _KEYS[keys["type"]]}
        return found

    def decimal_schema(self, schema: Any) -> Json:
        bounds = {name: float(schema[name]) for name in _BOUNDS if schema.get(name) is not None}
        number = self.float_schema({"type": "float", **bounds})  # type: ignore[typeddict-item]
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        whole = "*" if digits is None else f"{{0,{max(digits - (places or 0) - 1, 0)}}}"
        if digits is not None:
            limit = 10 ** (digits - (places or 0))
            number["allOf"] = [{"exclusiveMinimum": -limit, "exclusiveMaximum": limit}]
        if digits is not None and places is None:  # the point may stand anywhere
            splits = [
                {
                    "multipleOf": float(f"1e-{n}"),
                    "exclusiveMinimum": -(10 ** (digits - n)),
                    "exclusiveMaximum": 10 ** (digits - n),
                }
                for n in range(min(digits, 14) + 1)
            ]
            number["anyOf"] = splits
            text = rf"^-?(?=(\d\.?){{1,{digits}}}$)(0|[1-9]\d*)(\.\d+)?$"
        else:
            if places is not None:
                number.setdefault("allOf", []).append({"multipleOf": float(f"1e-{min(places, 14)}")})
            leading = "0" if digits is not None and digits <= places else rf"(0|[1-9]\d{whole})"
            text = f"^-?{leading}" + ("" if places == 0 else rf"(\.\d{{1,{places or ''}}})?") + "$"
        # A pattern cannot hold bounds, so a bounded Decimal is written as a number.
        return number if bounds else {"anyOf": [number, {"type": "string", "pattern": text}]}

    def datetime_schema(self, schema: Any) -> Json:
        return _zoned(schema, f"{formats.DATE}T", "YYYY-MM-DDTHH:MM:SS") or super().datetime_schema(schema)

    def time_schema(self, schema: Any) -> Json:
        return _zoned(schema, "", "HH:MM:SS") or super().time_schema(schema)

    def timedelta_schema(self, schema: Any) -> Json:
        # ISO 8601 as pydantic writes it, which RFC 3339's "duration" does not cover, and short enough to fit.
        day, time = r"(\d{1,4}Y)?(\d{1,4}M)?(\d{1,4}W)?(\d{1,6}D)?", r"(\d{1,4}H)?(\d{1,6}M)?(\d{1,8}(\.\d{1,6})?S)?"
        return {"type": "string", "pattern": rf"^-?P(?=.){day}(T(?=.){time})?$"}

    def uuid_schema(self, schema: Any) -> Json:
        found = super().uuid_schema(schema)
        if version := schema.get("version"):  # pydantic then names a format of its own, such as "uuid4"
            found["allOf"] = [{"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89abAB]"}]
        return found

    def url_schema(self, schema: Any) -> Json:
        schemes = "|".join(scheme.replace("+", r"\+") for scheme in schema.get("allowed_schemes") or ())
        host = r"([a-z0-9]+(-[a-z0-9]+)*\.)*[a-z][a-z0-9]*(-[a-z0-9]+)*(:[1-5]?\d{1,4})?"
        web = {"pattern": f"^({schemes})://{host}([/?#]|$)"} if "http" in schemes else {}
        return super().url_schema(schema) | web


def _zoned(schema: Any, date: str, shown: str) -> Json | None:
    """The standard formats demand a zone, which the model would invent. None if the type demands one too."""
    zone = {None: f"{formats.ZONE}?", "naive": ""}.get(schema.get("tz_constraint"))
    return (
        None if zone is None else {"type": "string", "pattern": f"^{date}{formats.LOCAL_TIME}{zone}$", "format": shown}
    )


def _closed(schema: Json) -> Json:
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def describe(python_type: Any) -> tuple[Json, pydantic.TypeAdapter[Any]]:
    """The schema of a type, and the adapter that builds its instances."""
    try:
        adapter = pydantic.TypeAdapter(python_type)
        return adapter.json_schema(schema_generator=_Generator), adapter
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise GrammarError(f"{python_type!r} has no JSON schema: {error.message}") from error


def instantiate(adapter: pydantic.TypeAdapter[Any], text: str) -> Any:
    try:
        return adapter.validate_json(text)
    except pydantic.ValidationError as error:
        reasons = (f"{'.'.join(map(str, ['$', *found['loc']]))}: {found['msg']}" for found in error.errors())
        raise ValueError("; ".join(reasons)) from error
    except Exception as error:  # a user's validator may raise anything, and one row must not end the batch
        raise ValueError(f"A validator raised {type(error).__name__}: {error}") from error
