"""Detection on text as people pass it on, and false alarms key by key."""

import functools
import json
import math
import random
import re
import textwrap
import unicodedata

import numpy as np
import pytest
from detect_support import KEY, PROSE
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SMOL2, load_tokenizer, small_tokenizer

from hf_ext import GumbelWatermark, KeyRing
from hf_ext.watermark.hypotheses import ways_to_search, ways_to_test
from hf_ext.watermark.key_groups import group_keys
from hf_ext.watermark.mark import scheme_of
from hf_ext.watermark.race import Race
from hf_ext.watermark.reading import read

MARK = GumbelWatermark(KEY)
WORDS = sorted(set(re.findall(r"\b[a-z]{4,}\b", PROSE)))
TEMPLATES = {
    "markdown": "Here's what @ @ @ @ @ @:\n\n"
    + "\n".join(f'{n}. **The @ @**: It\'s @ @ "café @ @" @ @ - @ @ @ @ @ @ @ @ @ @.' for n in (1, 2, 3)),
    "json": '{"title": "The @ @ @", "tags": ["é @ @", "ü @ @", "🙂 @ @"], "n": 1.50, "body": {"text": "A'
    + " @ @ @ ñ" * 6
    + '"}}',
}


@functools.cache
def marked(kind):
    """The template, with each @ made the best of a few words, as a marked sampler would choose."""
    tokenizer, rng = load_tokenizer(SMOL2), random.Random(0)
    text, *rest = TEMPLATES[kind].split("@")
    for after in rest:
        longer = [text + word for word in rng.sample(WORDS, 12)]
        text = max(longer, key=lambda x: MARK.detect(tokenizer.encode(x)).token_scores[-1]) + after
    return text


def curled(text):
    return re.sub(r'"(?=\w)', "“", text).replace('"', "”").replace("'", "’").replace(" - ", " – ")


def wrapped(text):
    return "\n".join(textwrap.fill(line, 40) for line in text.split("\n"))


def quoted(text):
    return textwrap.indent(wrapped(text), "> > ", lambda line: True)


def dumped(**options):
    return lambda text: json.dumps(json.loads(text), **options).replace("1.5", "1.50")


HANDLINGS = {
    "stripped": ("markdown", lambda text: text.replace("**", "")),
    "rendered": ("markdown", lambda text: re.sub(r"\*\*|\d\. ", "", text)),
    "curled": ("markdown", curled),
    "wrapped": ("markdown", wrapped),
    "refilled": ("markdown", lambda text: textwrap.fill(text, 50)),
    "crlf": ("markdown", lambda text: wrapped(text).replace("\n", "\r\n")),
    "no-break spaces": ("markdown", lambda text: text.replace(" ", "\xa0")),
    "zero-width": ("markdown", "\u200b".join),
    "nfd": ("markdown", functools.partial(unicodedata.normalize, "NFD")),
    "reply": ("markdown", quoted),
    "mail": ("markdown", lambda text: quoted(curled(text.replace("**", ""))).replace("\n", "\r\n")),
    "minified": ("json", dumped(separators=(",", ":"), ensure_ascii=False)),
    "indented": ("json", dumped(indent="\t", ensure_ascii=False)),
    "escaped": ("json", dumped()),
    "in a code block": ("json", lambda text: f"```json\n{dumped(indent=4)(text)}\n```"),
}


@pytest.mark.parametrize("name", HANDLINGS)
def test_handling_keeps_the_evidence(name, tokenizer):
    kind, handle = HANDLINGS[name]
    text = handle(marked(kind))
    untouched, found = MARK.detect(marked(kind), tokenizer), MARK.detect(text, tokenizer)
    assert text != marked(kind) and found.log10_p_value < 0.75 * untouched.log10_p_value < -4
    assert len(found.token_scores) == len(tokenizer.encode(text))
    assert sum(found.token_scores) == pytest.approx(found.score)


@pytest.mark.parametrize("name", ["mail", "zero-width", "escaped"])
def test_spans_are_offsets_into_the_text_as_given(name, tokenizer):
    kind, handle = HANDLINGS[name]
    before, passage = "\u200b\r\n".join(PROSE[400:2400].split(" ")) + "\r\n\r\n", handle(marked(kind))
    [span] = MARK.locate(before + passage, tokenizer)
    assert (span.start, span.end) == pytest.approx((len(before), len(before + passage)), abs=0.15 * len(passage))


def test_the_p_value_pays_for_every_reading(tokenizer):
    text = HANDLINGS["mail"][1](marked("markdown"))
    ways, [group] = ways_to_test(text, read(text, tokenizer, 4), tokenizer), group_keys({None: scheme_of(MARK)})
    races = [Race(way.reading, None) for way in ways]
    log_ps = [race.log_p_value(group, race.scores(group).sum()) for race in races]
    paid = min(log_p - math.log(way.share) for log_p, way in zip(log_ps, ways, strict=True))
    assert len(ways) > 2 and MARK.detect(text, tokenizer).log10_p_value * math.log(10) == pytest.approx(paid)
    assert paid > min(log_ps) + 0.5


def test_plain_prose_pays_nothing(tokenizer):
    text = "Nobody in the harbour town could remember when the old ferry had last left the quay on time"
    [way] = ways_to_test(text, read(text, tokenizer, 4), tokenizer)
    assert way.share == 1 and way.reading.positions.tolist() == list(range(4, len(tokenizer.encode(text))))


_PIECES = ["\n", "\r", " ", "> ", "**", "1. ", "• ", "Ab", "cd", ": ", ".", "’", "“", "\u200b", "e\u0301", "終,", "🙂"]


@settings(max_examples=50)
@given(st.lists(st.sampled_from([*_PIECES, *'[]{},:"\\', '{"a":', "\\ud83d", "\\u00e9", "12", "<pad>"])).map("".join))
def test_any_text_has_readings_that_lie_within_it(text):
    tokenizer = small_tokenizer()
    tested, searched = (ways(text, read(text, tokenizer, 4), tokenizer) for ways in (ways_to_test, ways_to_search))
    assert all(0 < sum(way.share for way in ways) <= 1 + 1e-9 for ways in (tested, searched))
    for _, reading in searched:
        assert (np.diff(reading.offsets, axis=0) >= 0).all() and reading.offsets.max(initial=0) <= len(text)
    assert len(MARK.detect(text, tokenizer).token_scores) == len(tokenizer.encode(text))


def record(rng):
    return {
        "customer_reference": " ".join(rng.sample(WORDS, 2)),
        "subscription_status": rng.choice(["active", "cancelled"]),
        "created_at": f"2024-0{rng.randint(1, 3)}-{rng.randint(10, 28)}T00:00:00Z",
        "is_paid_in_full": rng.random() < 0.9,
        "remarks_of_the_agent": " ".join(rng.sample(WORDS, 20)),
    }


def receipt(rng):
    lines = [f"{rng.choice(WORDS)} {rng.choice(WORDS)} {rng.randint(1, 99)}.{rng.randint(10, 99)}" for _ in range(4)]
    return "\n".join(["TAX INVOICE", "DATE: 06/03/2018", *lines, "ROUNDING: 0.00", "GOODS SOLD ARE NOT RETURNABLE"])


@pytest.mark.parametrize("write", [lambda rng: json.dumps(record(rng)), receipt])
def test_no_key_accuses_many_texts_of_one_form(write, tokenizer):
    """A ring of 100 at this threshold names a key where it alone has p below 0.01."""
    ring, rng = KeyRing({key: GumbelWatermark(key) for key in range(100)}), random.Random(0)
    texts = [write(rng) for _ in range(150)]

    def worst_share(inputs, *tokenizer):
        labels = [ring.detect(x, *tokenizer, p_value_threshold=1 - 0.99**100).label for x in inputs]
        return max(labels.count(key) for key in range(100)) / len(texts)

    assert worst_share(texts, tokenizer) <= 0.04 < worst_share(map(tokenizer.encode, texts))


def test_a_schemas_own_text_is_not_scored(tokenizer):
    text = json.dumps([{"is_the_customer_known": True, "kind_of_account": "free", "age": age} for age in (25, 61)])
    for value in (
        text,
        text[:-20],
        tokenizer.encode(text),
        json.dumps(json.loads(text), indent=2),
        curled(text),
        repr(json.loads(text)),
    ):
        ways = ways_to_test(value, read(value, tokenizer, 4), tokenizer)
        assert MARK.detect(value, tokenizer).too_short and not any(len(way.reading.positions) for way in ways)


def test_a_strong_mark_is_found_in_stock_text(tokenizer):
    text, rng = "NOTICE", random.Random(0)
    for _ in range(40):
        longer = [f"{text} {word.upper()}" for word in rng.sample(WORDS, 12)]
        text = max(longer, key=lambda x: (found := MARK.detect(tokenizer.encode(x))).score - found.num_scored_tokens)
    assert MARK.detect(text, tokenizer).p_value < 1e-4
