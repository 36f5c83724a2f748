import copy
import gc
import json
import math
import re
import weakref

import jsonschema
import pytest
import torch
from support import Prefer, Script, chat, load_tokenizer, run, small_tokenizer, texts, tiny_model
from transformers import pipeline

from hf_ext import Grammar, GrammarError, GrammarLogitsProcessor, StopStringCriteria, generate
from hf_ext.tokens import vocabulary_of

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}


def constrained(model, tokenizer, grammar, prompts="Hello", first=(), **options):
    processors = [*first, GrammarLogitsProcessor(tokenizer, grammar)]
    return run(model, tokenizer, prompts, processors=processors, **options)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar.regex(r"the (終|😀)[0-9]{2}"), r"the (終|😀)[0-9]{2}"),
        (Grammar.choice(["yes", " no", "a.b"]), r"yes| no|a\.b"),
        (Grammar.lark('start: "(" ("x" | "y") ")"'), r"\([xy]\)"),
        (Grammar.gbnf('root ::= "n=" digit digit\ndigit ::= [0-4]'), r"n=[0-4]{2}"),
        (SCHEMA, r'\{"name": ".*", "ok": (true|false)\}'),
    ],
)
def test_each_kind_of_grammar(kind, grammar, pattern):
    tokenizer = small_tokenizer(kind)
    model = tiny_model(tokenizer, vocab_size=len(tokenizer) + 300)
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": 8, "max_new_tokens": 70}
    for completion in generate(model, tokenizer, "Hello", grammar=grammar, fast=False, **options):
        assert re.fullmatch(pattern, completion.content, re.DOTALL) and completion.valid
        decoded = tokenizer.decode([*tokenizer.encode("a"), *completion.token_ids], skip_special_tokens=True)
        assert decoded == "a" + completion.content and completion.token_ids[-1] == tokenizer.eos_token_id


def test_the_calls_eos_inherits_the_other_ones_probability(tokenizer):
    model = tiny_model(tokenizer, eos_token_id=0)  # the tokenizer's is 2
    for pattern in ("yes", "yes(!+)?"):
        rows = constrained(model, tokenizer, Grammar.regex(pattern), first=[Prefer(2, tokenizer.encode("!")[0])])
        assert rows == [[*tokenizer.encode("yes"), 0]]


def test_a_finished_grammar_allows_only_eos(tokenizer):
    processor = GrammarLogitsProcessor(tokenizer, Grammar.choice(["yes"]), prompt_length=0)
    scores = torch.zeros(1, len(tokenizer) + 999)
    for ids in (tokenizer.encode("yes"), [*tokenizer.encode("yes"), 2, 2]):
        assert processor(torch.tensor([ids]), scores)[0].isfinite().nonzero().tolist() == [[2]]
    assert not scores.any()


def test_a_call_without_eos_is_refused(tokenizer):
    with pytest.raises(ValueError, match="eos_token_id="):
        constrained(tiny_model(tokenizer, eos_token_id=None), tokenizer, SCHEMA)


@pytest.mark.parametrize("whitespace", ["fixed", "flexible"])
def test_a_model_that_always_prefers_a_space(model, tokenizer, whitespace):
    grammar = Grammar.json(SCHEMA, whitespace=whitespace)
    rows = constrained(model, tokenizer, grammar, first=[Prefer(*tokenizer.encode(" "))], max_new_tokens=400)
    jsonschema.validate(json.loads(texts(tokenizer, rows)[0]), SCHEMA)


def test_every_finished_beam_matches(model, tokenizer):
    first = [Prefer(*tokenizer.encode("c"))]
    rows = constrained(model, tokenizer, Grammar.regex("(ab)+c"), first=first, num_beams=3, num_return_sequences=3)
    assert all(re.fullmatch("(ab)+c", text) for text in texts(tokenizer, rows))


def test_a_pipeline_over_two_prompts(model, tokenizer):
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    processors = [GrammarLogitsProcessor(tokenizer, SCHEMA)]
    for [result] in generator(["One", "Two"], logits_processor=processors, return_full_text=False, max_new_tokens=50):
        jsonschema.validate(json.loads(result["generated_text"]), SCHEMA)


@pytest.mark.parametrize("mode", [{"do_sample": True}, {"num_beams": 2}])
def test_each_copy_follows_its_prompts_grammar(model, tokenizer, mode):
    grammars = [Grammar.regex("[0-9]{3}"), None, Grammar.regex("[a-z]{3}")]
    output = texts(tokenizer, constrained(model, tokenizer, grammars, ["a", "b", "c"], num_return_sequences=2, **mode))
    kinds = [[bool(re.fullmatch(pattern, text)) for pattern in ("[0-9]{3}", "[a-z]{3}")] for text in output]
    assert kinds == [[True, False]] * 2 + [[False, False]] * 2 + [[False, True]] * 2


def test_two_grammars_for_one_prompt(model, tokenizer):
    with pytest.raises(ValueError, match="2 grammars for 1 prompt"):
        constrained(model, tokenizer, [SCHEMA, SCHEMA], num_return_sequences=2, do_sample=True)


def test_other_rows_go_on_after_a_stop_string(model, tokenizer):
    grammars = [Grammar.regex("a![0-9]{9}"), Grammar.regex("[0-9]{9}")]
    criteria = [StopStringCriteria(tokenizer, "!")]
    first, second = texts(
        tokenizer, constrained(model, tokenizer, grammars, ["x", "y"], criteria=criteria, pad_token_id=0)
    )
    assert first == "a!" and re.fullmatch("[0-9]{9}", second)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("ban", [{"min_new_tokens": 9}, {"suppress_tokens": list(range(3, 49152))}])
def test_the_grammar_overrules_an_earlier_ban_and_says_so(model, tokenizer, ban, do_sample, fast):
    options = {**ban, "do_sample": do_sample, "fast": fast}
    with pytest.warns(UserWarning, match="min_new_tokens"):
        [completion] = generate(model, tokenizer, "Hi", grammar=Grammar.regex("yes"), **options)
    assert (completion.content, completion.valid) == ("yes", True)


def test_a_later_ban_is_a_clear_error(model, tokenizer):
    processors = [GrammarLogitsProcessor(tokenizer, SCHEMA), lambda input_ids, scores: scores - math.inf]
    with pytest.raises(GrammarError, match="put the GrammarLogitsProcessor after"):
        run(model, tokenizer, processors=processors)


@pytest.mark.parametrize("literal", ["<think>", "<|im_start|>"])  # an added token, and a special one
def test_a_literal_that_is_also_a_token(smol3_model, smol3_tokenizer, literal):
    [completion] = generate(smol3_model, smol3_tokenizer, "Hi", grammar=Grammar.choice([f"a{literal}b"]))
    assert (completion.content, completion.valid) == (f"a{literal}b", True)


def test_lark_may_ask_for_a_special_token(model, tokenizer):
    [completion] = generate(model, tokenizer, "Hi", grammar=Grammar.lark('start: "a" <|im_start|> "b"'))
    assert tokenizer.decode(completion.token_ids) == "a<|im_start|>b<|im_end|>"
    assert (completion.content, completion.valid) == ("ab", True)


def test_a_free_string_at_the_limit(model, tokenizer):
    options = {"logits_processor": [Script(tokenizer, '"one two three four five six seven"')], "max_new_tokens": 6}
    [completion] = generate(model, tokenizer, "Hi", grammar={"type": "string"}, **options)
    assert (completion.finish_reason, completion.parsed, completion.valid) == ("length", None, False)
    assert "length limit" in completion.error


def test_a_matcher_error_is_raised(model, tokenizer, monkeypatch):
    from llguidance import LLParserLimits

    grammar = Grammar.lark('start: "x" item\nitem: item item | "a" | "b" | "c"')
    monkeypatch.setattr("hf_ext.grammar.matchers._LIMITS", LLParserLimits(max_items_in_row=30, verbose_errors=False))
    with pytest.raises(GrammarError, match="gave up during generation"):
        constrained(model, tokenizer, grammar, first=[Prefer(*tokenizer.encode("a"))], max_new_tokens=60)


def test_a_tokenizer_that_cannot_spell_the_grammar():
    t5 = load_tokenizer("google-t5/t5-small")
    with pytest.raises(GrammarError, match=r"cannot spell .*\{"):
        GrammarLogitsProcessor(t5, SCHEMA)
    with pytest.raises(GrammarError, match=r"cannot spell .*\{"):
        constrained(tiny_model(t5), t5, Grammar.regex(r"[ab]c\{"))
    assert generate(tiny_model(t5), t5, "Hi", grammar=Grammar.choice(["yes", "no"]))[0].parsed in ("yes", "no")


def test_bad_arguments(tokenizer):
    with pytest.raises(ValueError, match="needs a grammar or tools"):
        GrammarLogitsProcessor(tokenizer)
    with pytest.raises(TypeError, match=r"Grammar\.regex"):
        GrammarLogitsProcessor(tokenizer, "[a-z]+")
    with pytest.raises(GrammarError, match="special token"):
        GrammarLogitsProcessor(tokenizer, Grammar.lark("start: <|nothing|>"))


def test_the_real_model_writes_valid_json(real_model, tokenizer):
    [completion] = generate(real_model, tokenizer, chat("Is Paris a city? Answer in JSON."), grammar=SCHEMA)
    jsonschema.validate(completion.parsed, SCHEMA)
    assert json.loads(completion.content) == completion.parsed


def test_a_number_cut_by_the_limit_is_not_valid(model, tokenizer):
    options = {"logits_processor": [Script(tokenizer, "123456")], "max_new_tokens": 3}
    [completion] = generate(model, tokenizer, "Hi", grammar=int, **options)
    assert (completion.content, completion.valid) == ("123", False)


def test_plug_ins_can_be_copied(model, tokenizer):
    processors, criteria = [GrammarLogitsProcessor(tokenizer, SCHEMA)], [StopStringCriteria(tokenizer, "ok")]
    expected = run(model, tokenizer, processors=processors, criteria=criteria)
    assert run(model, tokenizer, processors=copy.deepcopy(processors), criteria=copy.deepcopy(criteria)) == expected


def test_ctrl_c_inside_the_engines_callback_stays_ctrl_c(model, tokenizer, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    grammar = Grammar.regex("[ab] then text that no other test forces")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hf_ext.tokens.Vocabulary.encode", interrupt)
        generate(model, tokenizer, "Hi", grammar=grammar)
    assert generate(model, tokenizer, "Hi", grammar=grammar)[0].valid


def test_a_tokenizers_tables_are_freed_with_it():
    tokenizer = copy.deepcopy(small_tokenizer())
    generate(tiny_model(tokenizer), tokenizer, "Hi", grammar=SCHEMA, max_new_tokens=40, close_at_limit=True)
    tables = weakref.ref(vocabulary_of(tokenizer))
    del tokenizer
    gc.collect(), gc.collect()  # the first frees the tokenizer, and the second the cycles among its tables
    assert tables() is None
