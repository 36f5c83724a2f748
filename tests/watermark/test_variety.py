"""A watermark's unmarked opening, on every route."""

import math

import pytest
import torch
from support import ids_of, passes_of, run, small_tokenizer, tiny_model

from hf_ext import Grammar, GrammarLogitsProcessor, GumbelLogitsProcessor, GumbelWatermark, fast_decode, generate
from hf_ext.kernels.reference import context_streams, uniforms
from hf_ext.watermark.variety import OPENING_NATS
from tests.api.test_requests import ROUTES

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER)
KEY = 77
AUTO, ON, OFF = (GumbelWatermark(KEY, variety=variety) for variety in ("auto", True, False))
FORCED = Grammar.regex("Zqx#7 [a-z]{2} Qz#x [a-z ]{60}")
COLD = {"do_sample": True, "temperature": 0.6, "top_k": 5, "top_p": 0.9, "max_new_tokens": 40}


def distinct(rows):
    return len(set(map(tuple, rows)))


def keyed_token(context, scores):
    u = uniforms(context_streams(KEY, torch.tensor([context])), torch.arange(len(scores))[None])[0]
    return int((scores - (-u.log()).log()).argmax())


def test_marking_begins_exactly_where_the_surprisal_adds_up():
    inputs, settings = TOKENIZER("the work", return_tensors="pt"), COLD | {"num_return_sequences": 4, "top_p": 1.0}
    torch.manual_seed(1)
    output = MODEL.generate(
        **inputs, watermarking_config=AUTO, output_logits=True, return_dict_in_generate=True, **settings
    )
    torch.manual_seed(1)
    plain = run(MODEL, TOKENIZER, "the work", custom_generate=fast_decode, **settings)
    for row, new in enumerate(output.sequences[:, inputs.input_ids.shape[1] :].tolist()):
        total, opening = 0.0, 0
        for j, token in enumerate(new):
            scores = output.logits[j][row] / 0.6
            scores[scores < scores.topk(5).values[-1]] = -math.inf
            if total < OPENING_NATS:
                total, opening = total - scores.log_softmax(0)[token], j + 1
                assert token == plain[row][j]
            elif new[j - 4 : j] not in [new[i - 4 : i] for i in range(4, j)]:
                assert token == keyed_token(new[j - 4 : j], scores)
        assert 4 < opening < 30


@pytest.mark.parametrize("grammar", [None, FORCED])
def test_every_route_gives_the_same_varied_tokens(grammar):
    torch.manual_seed(2)
    processors = [GrammarLogitsProcessor(TOKENIZER, grammar)] if grammar else []
    expected = run(MODEL, TOKENIZER, ["a b"] * 6, processors=processors, watermarking_config=AUTO, **COLD)
    assert distinct(expected) == 6 and sum(AUTO.detect(row).score for row in expected) > 1.15 * 6 * 40
    for loop in (None, fast_decode):
        torch.manual_seed(2)
        options = {"processors": [*processors, GumbelLogitsProcessor(AUTO)], "custom_generate": loop}
        assert run(MODEL, TOKENIZER, "a b", num_return_sequences=6, **options, **COLD) == expected
    for route in ROUTES.values():
        torch.manual_seed(2)
        found = generate(MODEL, TOKENIZER, ["a b"] * 6, watermark=AUTO, grammar=grammar, batch_size=4, **route, **COLD)
        assert ids_of(found) == [row[: len(ids)] for row, ids in zip(expected, ids_of(found), strict=True)]


def test_a_forced_opening_needs_variety():
    def samples(mark):
        grammar = Grammar.regex("Zqx#7 [a-z ]{60}")
        return ids_of(generate(MODEL, TOKENIZER, "a", watermark=mark, grammar=grammar, num_return_sequences=8, **COLD))

    assert (distinct(samples(OFF)), distinct(samples(AUTO))) == (1, 8)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_drafts_change_no_token(seed):
    # With three tokens to choose from, the output repeats itself, so that drafts are made within the opening.
    allowed = TOKENIZER.convert_tokens_to_ids(["a", "b", "c"])
    banned = [token for token in range(len(TOKENIZER)) if token not in allowed]
    options = COLD | {"suppress_tokens": banned, "temperature": 0.25, "max_new_tokens": 60, "watermarking_config": ON}
    assistant = tiny_model(TOKENIZER, seed=1)
    assistant.generation_config.num_assistant_tokens = 3

    def tokens(**route):
        torch.manual_seed(seed)
        return run(MODEL, TOKENIZER, "abcabcaabbcc" * 2, **route, **options)

    expected = tokens()
    assert tokens(assistant_model=assistant) == tokens(prompt_lookup_num_tokens=4) == expected
    with passes_of(MODEL) as shapes:
        assert tokens(custom_generate=fast_decode) == expected
    assert max(size for _, size in shapes[1:]) > 1


@pytest.mark.parametrize("route", ["generate", "plug-in", "fast_decode"])
def test_separate_calls_vary_with_their_seeds(route):
    grammar = Grammar.regex("Zqx#7 [a-z ]{60}")

    def sample(mark, seed):
        if route == "generate":
            return generate(MODEL, TOKENIZER, "a", watermark=mark, grammar=grammar, seed=seed, **COLD)[0].token_ids
        torch.manual_seed(seed)
        processors = [GrammarLogitsProcessor(TOKENIZER, grammar), GumbelLogitsProcessor(mark)]
        loop = fast_decode if route == "fast_decode" else None
        return run(MODEL, TOKENIZER, "a", processors=processors, custom_generate=loop, **COLD)[0]

    assert distinct(sample(AUTO, seed) for seed in (0, 1, 2, 3, 0)) == 4
    assert distinct(sample(OFF, seed) for seed in range(3)) == 1


def test_an_output_that_has_begun_gets_no_second_opening():
    def continued(mark):
        torch.manual_seed(0)
        processors = [GumbelLogitsProcessor(mark, prompt_length=1)]
        return run(MODEL, TOKENIZER, "the work of a b c d", processors=processors, **COLD)

    with pytest.warns(UserWarning, match="opening afresh"):
        assert continued(AUTO) == continued(OFF) != continued(ON)


@pytest.mark.parametrize(("mark", "rows"), [(ON, 1), (AUTO, 1), (AUTO, 3)])
def test_a_users_own_loop_may_be_rerun_and_move_its_rows(mark, rows):
    processor, scores = GumbelLogitsProcessor(mark, prompt_length=1), torch.zeros(3)
    outputs = []
    for _ in range(2):
        ids = torch.full((rows, 1), 9)
        for _ in range(30):
            ids = torch.cat([ids, processor(ids, scores.expand(rows, -1)).argmax(1, keepdim=True)], 1).roll(1, 0)
        outputs += ids[:, 1:].tolist()
    assert distinct(outputs) == 2 * rows
    for new in outputs:
        for j in range(math.ceil(OPENING_NATS / math.log(3)), 30):
            context = new[j - 4 : j]
            assert context in [new[i - 4 : i] for i in range(4, j)] or new[j] == keyed_token(context, scores)
