"""Formats, key order, spelling, references and unenforced keywords."""

import datetime
import ipaddress
import json
import random
import re
import uuid

import pytest
from schema_support import Judge

from hf_ext import Grammar, GrammarError
from hf_ext.grammar import matchers
from hf_ext.tokens import vocabulary_of

FORMATS = {
    "date": (["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31", "0000-01-01"]),
    "time": (["10:00:00.5+02:00"], ["10:00:00", "24:00:00Z"]),
    "date-time": (["2024-01-31T10:00:00Z"], ["2024-01-31 10:00:00Z", "2024-01-31"]),
    "duration": (["P1Y2M", "PT5S", "P2W"], ["P", "PT", "P1S"]),
    "email": (["a.b+c@example.com"], ["a..b@example.com", "a@", "a"]),
    "hostname": (["a-b.example"], ["-a", "a" * 64, "a." * 127 + "a"]),
    "ipv4": (["10.0.0.255"], ["10.0.0.256", "01.0.0.1"]),
    "ipv6": (["::", "1::2:3", "::ffff:1.2.3.4", "1:2:3:4:5:6:7::"], ["1::2::3", "1:2:3:4:5:6:7", "12345::"]),
    "uri": (["https://u@[::1]:80/a?b#c", "urn:a:b"], ["/a", "http://a b", "http://é"]),
    "uri-reference": (["", "../a#b", "//host"], ["a b", "1:a", "\\"]),
    "iri": (["http://é.example/ü"], ["é"]),
    "iri-reference": (["é#ü"], ["é ü"]),
    "uri-template": (["file:///{path}{?a,b*}"], ["{a", "{}"]),
    "uuid": ([str(uuid.NAMESPACE_DNS)], [uuid.NAMESPACE_DNS.hex]),
    "json-pointer": (["", "/a~1b/0"], ["a", "/~"]),
    "regex": (["", r"^[a-z0-9_-]{3,16}$", r"(?:a|(b(\.c)*))+?\b(?!x)"], ["(", "[a", "a**", "[z-a]", "a{3,2}", "\\"]),
    "idn-hostname": (["bücher.example", "例え.テスト", "a-b.example"], ["a..b", "-a"]),
    "idn-email": (["ü@bücher.example", "a@b"], ["ü", "ü@"]),
    "relative-json-pointer": (["0#", "1/a"], ["/a", "01"]),
}
READERS = {
    "date": datetime.date.fromisoformat,
    "date-time": lambda text: datetime.datetime.fromisoformat(text.upper()),
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
    "regex": re.compile,
    "idn-hostname": lambda text: text.encode("idna"),
}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}


@pytest.mark.filterwarnings("ignore:Possible (nested )?set")
@pytest.mark.parametrize("name", FORMATS)
def test_standard_formats(name):
    grammar, rng = Grammar.json({"type": "string", "format": name}), random.Random(0)
    judge, (good, bad) = Judge(grammar), FORMATS[name]
    assert [*filter(judge.value, good + bad)] == good
    assert [grammar._schema.parse(json.dumps(text)) for text in good] == good
    for text in bad:
        with pytest.raises(ValueError, match=f"not a valid {name}"):
            grammar._schema.parse(json.dumps(text))
    for _ in range(40 if name in READERS else 0):
        READERS[name](grammar._schema.parse(judge.walk(rng, 4000)))


def test_other_formats_are_annotations():
    grammar = Grammar.json({"type": "string", "format": "slug"})
    assert Judge(grammar).value("any thing")
    assert grammar.unenforced == []


@pytest.mark.parametrize(
    ("schema", "pointer", "good", "bad"),
    [
        ({"not": TAGS}, "not/uniqueItems", ["a", "a"], ["a", "b"]),
        ({"not": {"format": "regex"}}, "not/format", "(", "a+"),
        ({"pattern": r"^(.)\1$"}, "pattern", "aa", "ab"),
        ({"not": {"pattern": "(?<=b )a"}}, "not/pattern", "ba", "b a"),
        ({"type": "integer", "not": {"multipleOf": 9973}}, "not/multipleOf", 4, 9973),
        ({"type": "integer", "multipleOf": 0.123456789}, "multipleOf", 123456789, 1),
    ],
)
def test_what_cannot_be_enforced_is_refused_or_listed(schema, pointer, good, bad):
    schema, pointer = {"properties": {"a/b": schema}}, f"#/properties/a~1b/{pointer}"
    with pytest.raises(GrammarError, match=f"{pointer}.*strict=False"):
        Grammar.json(schema)
    grammar = Grammar.json(schema, strict=False)
    assert grammar.unenforced == [pointer]
    assert Judge(grammar).value({"a/b": good})
    assert grammar._schema.parse(json.dumps({"a/b": good})) == {"a/b": good}
    with pytest.raises(ValueError, match="a/b"):
        grammar._schema.parse(json.dumps({"a/b": bad}))


def test_a_oneof_with_too_many_cases_keeps_its_branches():
    branches = [{"properties": {f"k{i}_{j}": {"type": "string"} for j in range(5)}} for i in range(8)]
    grammar = Grammar.json({"oneOf": [{"type": "object", **branch} for branch in branches]}, strict=False)
    assert grammar.unenforced == ["#/oneOf"]
    assert not Judge(grammar).value(1)


def test_declared_order_or_required_first():
    judge = Judge(Grammar.json({"properties": {"a": {}, "b": {}, "c": {}}, "required": ["c", "b"]}))
    accepted = [keys for keys in ("abc", "bca", "cba", "bcx", "acb", "xbc", "ab") if judge.value(dict.fromkeys(keys))]
    assert accepted == ["abc", "bca", "cba", "bcx"]


@pytest.mark.parametrize("text", ['{"a": 1, "a": "x"}', '{"a": 1, "a": 1}', r'{"a": 1, "\u0061": "x"}'])
def test_a_declared_key_cannot_come_again(text):
    judge = Judge(Grammar.json({"properties": {"a": {"type": "integer"}}}))
    assert judge.text('{"a": 1, "b": "x"}')
    assert not judge.text(text)


@pytest.mark.parametrize("extra", [{}, {"pattern": "^a"}])
def test_escapes_under_max_length(tokenizer, extra):
    matcher = matchers.new_matcher(vocabulary_of(tokenizer), Grammar.json({"maxLength": 2, **extra})._compiled)

    def accepts(text):
        fresh, tokens = matcher.deep_copy(), tokenizer.encode(text, add_special_tokens=False)
        return fresh.try_consume_tokens(tokens) == len(tokens) and fresh.is_accepting()

    texts = [r'"a\""', '"a😀"', '"a\t"', r'"a\'"', r'"a\"b"', r'"a\ud83d"']
    assert [*filter(accepts, texts)] == texts[:2]


def test_whitespace():
    value = {"a": [1, {"b": []}], "c": {}}
    texts = [json.dumps(value, **style) for style in ({}, {"indent": 4}, {"separators": ",:"}, {"indent": "\t"})]
    assert [*filter(Judge(Grammar.json()).text, texts)] == texts[:1]
    assert all(map(Judge(Grammar.json(whitespace="flexible")).text, texts))


@pytest.mark.parametrize("favourite", [b" ", b"\n", b"\t\r"])
def test_a_model_that_prefers_whitespace_still_closes_the_object(favourite):
    schema = {"type": "object", "properties": {"a": {"const": [1]}}, "required": ["a"]}
    judge, written = Judge(Grammar.json(schema, whitespace="flexible")), bytearray()
    matcher = judge.matcher
    while not matcher.is_accepting():
        allowed = judge.allowed(matcher)
        written.append(next(byte for byte in favourite + b'}]{["a:1' if byte in allowed))
        matcher.try_consume_tokens([judge.tokens[written[-1]]])
        assert len(written) < 120
    assert json.loads(written) == {"a": [1]}


@pytest.mark.parametrize("text", ["NaN", "-Infinity", "1e999", "[1,", "01", "1.", "[" * 100_000])
def test_what_is_not_finite_json_is_neither_written_nor_parsed(text):
    grammar = Grammar.json(True)
    assert not Judge(grammar).text(text[:10])
    with pytest.raises(ValueError, match=r"not JSON|too deeply"):
        grammar._schema.parse(text)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"type": "null"}}},
        {"$ref": "#here", "$defs": {"a": {"$anchor": "here", "type": "null"}}},
        {"$dynamicRef": "#here", "$defs": {"a": {"$dynamicAnchor": "here", "type": "null"}}},
        {"$id": "https://example.com/a/b", "$ref": "c", "$defs": {"enum": {"$id": "/a/c", "type": "null"}}},
        {"$id": "urn:example:a", "$ref": "urn:example:a#/x/0", "x": [{"type": "null"}]},
        {
            "$ref": "a.json",
            "x-old": {"$id": "a.json", "type": "integer"},
            "$defs": {"a": {"$id": "a.json", "type": "null"}},
        },
        {"allOf": [{"$id": "inner", "allOf": [{"$ref": "#/definitions/a"}]}], "definitions": {"a": {"type": "null"}}},
        {"$ref": "#/x/a", "x": {"a": {"$id": "unseen", "$ref": "#/x/b"}, "b": {"type": "null"}}},
        {"$schema": DRAFT_4, "allOf": [{"$ref": "#here"}], "definitions": {"a": {"id": "#here", "type": "null"}}},
    ],
)
def test_references_within_the_schema(schema):
    assert [*filter(Judge(Grammar.json(schema)).value, [None, 1, {}])] == [None]


def test_one_of_many_unanchored_patterns(tokenizer):
    words = ["DRAFT", "IN_REVIEW", "APPROVED", "REJECTED", "PUBLISHED", "ARCHIVED", "DELETED"]
    grammar = Grammar.json({"type": "string", "oneOf": [{"pattern": word} for word in words]})
    assert [*filter(Judge(grammar).value, ["a DRAFT", "DRAFT, DELETED", "none"])] == ["a DRAFT"]
    matcher = matchers.new_matcher(vocabulary_of(tokenizer), grammar._compiled)
    for token in tokenizer.encode('"It is IN_RE, or a DRAFT."', add_special_tokens=False):
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)


def test_an_impossible_optional_member_is_never_begun():
    schema = {"properties": {"a": {"$ref": "#/$defs/endless"}}, "additionalProperties": False, "type": "object"}
    schema["$defs"] = {"endless": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/endless"}}}
    judge, rng = Judge(Grammar.json(schema)), random.Random(0)
    assert {judge.walk(rng) for _ in range(10)} == {"{}"}


def test_the_cache_follows_content_and_is_bounded():
    schema = {"enum": [1]}
    first = Grammar.json(schema)._schema
    assert Grammar.json({"enum": [1]})._schema is first
    schema["enum"][0] = True
    assert Grammar.json(schema)._schema.parse("true") is True
    assert first.parse("1") == 1
    for number in range(2, 200):
        Grammar.json({"const": number})
    assert Grammar.json({"enum": [1]})._schema is not first
