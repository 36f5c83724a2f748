"""Log-probabilities equal teacher forcing on every route, and `confidence` follows from them."""

import json
import re

import pytest
import torch
from architectures import tiny
from support import batching, ids_of, passes_of, small_tokenizer, tiny_model
from transformers import T5Config, T5ForConditionalGeneration

from hf_ext import Grammar, GrammarLogitsProcessor, GumbelWatermark, PrefixCache, generate, stream
from hf_ext.grammar.schema.spans import pointer_of
from hf_ext.sequence.nesting import leaves

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER)
PROMPTS = ["a", "the work of the licensor and the work of the"]
GRAMMAR = Grammar.regex(r'\{"name": "[a-z ]{1,9}", "the work": [0-9]\} and so on')
ROUTES = {
    "packed": {},
    "from a prefix cache": {"prefix_cache": PrefixCache()},
    "penalised": {"repetition_penalty": 3.0, "suppress_tokens": [5]},
    "watermarked": {"watermark": GumbelWatermark(1), "temperature": 0.6, "num_return_sequences": 2},
    "loop": {"fast": False, "repetition_penalty": 3.0, "do_sample": True, "num_return_sequences": 2},
    "guided": {"guidance_scale": 2.0},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 2.0},
    "assisted": {"assistant_model": tiny_model(TOKENIZER, seed=1)},
    "prompt lookup": {"prompt_lookup_num_tokens": 3},
    "continuous": {**batching(), "repetition_penalty": 3.0},
}


@torch.no_grad()
def check(model, prompt, completion, count):
    ids, tokens = TOKENIZER.encode(prompt), completion.token_ids
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([ids]), decoder_input_ids=torch.tensor([[0, *tokens[:-1]]])).logits[0]
    else:
        logits = model(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1]
    table = logits.log_softmax(1)
    assert completion.logprobs == pytest.approx(table[range(len(tokens)), tokens].tolist(), abs=1e-3)
    for top, values, best in zip(completion.top_logprobs, *table.topk(count), strict=True):
        assert list(top) == best.tolist() and list(top.values()) == pytest.approx(values.tolist(), abs=1e-3)


@pytest.mark.parametrize("grammar", [GRAMMAR, None], ids=["forced text", "free"])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_agrees_with_teacher_forcing(route, grammar):
    options = {"grammar": grammar, "max_new_tokens": 40 if grammar else 9, "seed": 0, **ROUTES[route]}
    plain, scored = (generate(MODEL, TOKENIZER, PROMPTS, **options, logprobs=n) for n in (None, 3))
    assert ids_of(plain) == ids_of(scored)
    assert plain[0].logprobs is plain[0].top_logprobs is plain[0].confidence is plain[0].quotes is None
    for index, completion in enumerate(scored):
        check(MODEL, PROMPTS[index * 2 // len(scored)], completion, 3)


@pytest.mark.parametrize("name", ["bloom", "t5"])
def test_models_that_are_not_packed(name):
    config = T5Config(
        vocab_size=len(TOKENIZER), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = T5ForConditionalGeneration(config).eval() if name == "t5" else tiny(name)
    completions = generate(model, TOKENIZER, PROMPTS, grammar=GRAMMAR, max_new_tokens=40, logprobs=1)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        check(model, prompt, completion, 1)


@pytest.mark.parametrize("route", ["packed", "loop", "assisted", "continuous"])
def test_a_streams_deltas_add_up(route):
    options = {"grammar": GRAMMAR, "stop": "so", "logprobs": 0, "seed": 0, **ROUTES[route]}
    deltas = list(stream(MODEL, TOKENIZER, PROMPTS, **options))
    for index, completion in enumerate(generate(MODEL, TOKENIZER, PROMPTS, **options)):
        streamed = [value for delta in deltas if delta.index == index for value in delta.logprobs]
        assert streamed == pytest.approx(completion.logprobs, abs=1e-4) and len(streamed) == len(completion.token_ids)


@pytest.mark.parametrize("route", ["packed", "prompt lookup", "continuous"])
def test_each_request_has_its_own_count(route):
    fields = [{"logprobs": True, "top_logprobs": 2}, {"logprobs": False}, {"logprobs": True}, {}]
    requests = [{"prompt": "a", **own} for own in fields]
    two, off, none, inherited = generate(MODEL, TOKENIZER, requests, max_new_tokens=4, logprobs=1, **ROUTES[route])
    assert off.logprobs is None
    for completion, count in ((two, 2), (none, 0), (inherited, 1)):
        check(MODEL, "a", completion, count)


def test_forced_text_is_scored_in_few_passes_and_bounded_pieces():
    rows = []
    with passes_of(MODEL) as shapes, MODEL.lm_head.register_forward_hook(lambda _, __, out: rows.append(out.shape[1])):
        [completion] = generate(MODEL, TOKENIZER, "a", grammar=Grammar.choice(["xq" * 100]), logprobs=0)
    check(MODEL, "a", completion, 0)
    assert len(completion.token_ids) > 200 and len(shapes) < 15 and max(rows) < 30


@pytest.mark.parametrize(
    ("options", "message"),
    [({"logprobs": -1}, "logprobs"), ({"logprobs": 10**6}, "fewer"), ({"top_logprobs": 2}, "needs logprobs=True")],
)
def test_bad_counts(options, message):
    with pytest.raises(ValueError, match=message):
        generate(MODEL, TOKENIZER, "a", **options)


def test_leaves_are_found_by_pointer():
    value = {"a/b": [1.5, 'x"]', {"~": None}, [], {}], "": {"é": True}}
    text = json.dumps(value, indent=1, ensure_ascii=False).encode()
    found = {pointer_of(path): json.loads(text[start:end]) for path, start, end in leaves(text)}
    assert found == {"/a~1b/0": 1.5, "/a~1b/1": 'x"]', "/a~1b/2/~0": None, "/a~1b/3": [], "/a~1b/4": {}, "//é": True}


@pytest.mark.parametrize("route", ["packed", "loop", "beams", "assisted", "prompt lookup", "continuous"])
@torch.no_grad()
def test_confidence_is_a_values_probability_among_the_allowed_tokens(route):
    members = {"a": {"enum": ["work", "you"]}, "b": {"const": 1}, "c": {"type": "boolean"}}
    schema = {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
    options = {"grammar": schema, "reasoning": "think", "thinking_budget": 2, "logprobs": 0, **ROUTES[route]}
    prompt, completion = TOKENIZER.encode("a<think>"), generate(MODEL, TOKENIZER, "a<think>", **options)[0]
    ids = torch.tensor([prompt + completion.token_ids])
    processor = GrammarLogitsProcessor(TOKENIZER, schema, reasoning="think", prompt_length=len(prompt))
    logits, written, expected = MODEL(ids).logits, "", dict.fromkeys(["/a", "/b", "/c"], 1.0)
    spans = [re.search(rf'"{key}": ([^,}}]+)', TOKENIZER.decode(completion.token_ids)).span(1) for key in "ac"]
    for count, token in enumerate(completion.token_ids):
        end = len(prompt) + count
        probability = processor(ids[:, :end], logits[:, end - 1]).softmax(1)[0, token].item()
        before, written = len(written), TOKENIZER.decode(completion.token_ids[: count + 1])
        for pointer, (start, stop) in zip(("/a", "/c"), spans, strict=True):
            expected[pointer] *= probability if before < stop and len(written) > start else 1
    assert completion.confidence == pytest.approx(expected, rel=1e-2) and expected["/a"] < 0.999


@pytest.mark.parametrize("closed", [True, False])
def test_a_value_cut_short_has_no_confidence(real_model, tokenizer, closed):
    schema = {"properties": {"colour": {"type": "string"}, "story": {"type": "string", "minLength": 30}}}
    schema |= {"type": "object", "required": ["colour", "story"], "additionalProperties": False}
    prompt = '{"colour": "red", "story": "one two three four five six seven eight nine ten eleven twelve"}\n' * 3
    options = {"grammar": schema, "max_new_tokens": 22, "close_at_limit": closed, "logprobs": 0}
    [completion] = generate(real_model, tokenizer, prompt, **options)
    assert completion.valid is closed
    assert completion.confidence["/colour"] > 0.8 and completion.confidence["/story"] == 0
