"""`classify` against one plain forward pass for each prompt and label."""

import copy
import enum
from typing import Literal

import pytest
import torch
from architectures import HYBRID, PACKED, tiny
from input_support import TEMPLATES
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from pretend_device import PretendDevices, place
from support import chat, load_tokenizer, passes_of, small_tokenizer, tiny_model, tokens_fed
from tokenizers.pre_tokenizers import Metaspace
from tokenizers.processors import TemplateProcessing
from transformers import T5Config, T5ForConditionalGeneration

from hf_ext import classify

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER)
LABELS = [" the", " the work", " the work of you", " the license", "x", "é"]
PROMPTS = ["the work of the licensor and the one", "a", "the work of the licensor and", "a"]


@torch.no_grad()
def expected(model, ids, targets):
    totals = []
    for target in targets:
        if model.config.is_encoder_decoder:
            logits = model(torch.tensor([ids]), labels=torch.tensor([target])).logits[0]
        else:
            logits = model(input_ids=torch.tensor([ids + target])).logits[0, -len(target) - 1 : -1]
        totals.append(logits.log_softmax(1)[range(len(target)), target].double().sum())
    return torch.stack(totals).log_softmax(0)


def check(result, logs):
    assert torch.allclose(torch.tensor([*result.probabilities.values()], dtype=torch.double).log(), logs, atol=2e-3)
    assert result.label == list(result.probabilities)[logs.argmax()]


def check_raw(model, prompts=PROMPTS, labels=LABELS, **options):
    targets = [[*TOKENIZER.encode(label), TOKENIZER.eos_token_id] for label in labels]
    for prompt, result in zip(prompts, classify(model, TOKENIZER, prompts, labels, **options), strict=True):
        assert list(result.probabilities) == labels
        check(result, expected(model, TOKENIZER.encode(prompt), targets))


@pytest.mark.parametrize("name", [*PACKED, *HYBRID, "bamba", "bloom", "mamba", "openai-gpt", "recurrent_gemma"])
def test_architectures(name):
    bamba = {
        "attn_layer_indices": [1],
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
    }
    layers = {"recurrent_gemma": {"block_types": ["recurrent", "attention"]}, "bamba": bamba}
    check_raw(tiny(name, **layers.get(name, {})), PROMPTS[::2], batch_size=2)


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"),
        PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    ],
    ids=["lora", "prompt tuning"],
)
def test_adapters(config):
    check_raw(get_peft_model(tiny_model(TOKENIZER), config).eval())


def test_an_encoder_decoder_reads_its_prompt_once():
    tokenizer, labels = load_tokenizer("google-t5/t5-small"), ["card", "card payment", "card payment fee", "cash"]
    config = T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2, decoder_start_token_id=0)
    model, encodings = T5ForConditionalGeneration(config).eval(), []
    with model.encoder.register_forward_hook(lambda *_: encodings.append(1)):
        [result] = classify(model, tokenizer, "I lost it", labels, batch_size=1)
    assert encodings == [1]
    check(result, expected(model, tokenizer.encode("I lost it"), tokenizer(labels).input_ids))
    with pytest.raises(ValueError, match="cannot spell"):
        classify(model, tokenizer, "a", ["{"])
    with pytest.raises(ValueError, match="same tokens"):
        classify(model, tokenizer, "a", ["a b", "a  b"])


def test_a_target_gets_one_start_and_one_end_whatever_the_tokenizer_adds():
    tokenizer = copy.deepcopy(TOKENIZER)
    start, end = tokenizer.pad_token_id, tokenizer.eos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<pad> $A", special_tokens=[("<pad>", start)])
    ids = {"decoder_start_token_id": start, "eos_token_id": end, "pad_token_id": start}
    config = T5Config(vocab_size=len(tokenizer), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, **ids)
    model = T5ForConditionalGeneration(config).eval()
    [result] = classify(model, tokenizer, "a", LABELS)
    check(result, expected(model, tokenizer.encode("a"), [[*TOKENIZER.encode(label), end] for label in LABELS]))


def test_a_label_has_the_space_that_sentencepiece_puts_after_a_special_token():
    tokenizer = copy.deepcopy(small_tokenizer("pieces", ("<|assistant|>",)))
    tokenizer.backend_tokenizer.pre_tokenizer = Metaspace(prepend_scheme="always", split=False)
    tokenizer.chat_template = (
        "{{ messages[0].content }}<|assistant|>{% for m in messages[1:] %}{{ m.content }}</s>{% endfor %}"
    )
    model, spaced = tiny_model(tokenizer), tokenizer.convert_tokens_to_ids(["▁the", "▁of"])
    [result] = classify(model, tokenizer, chat(), ["the", "of"])
    ids = tokenizer.encode("Hi<|assistant|>", add_special_tokens=False)
    check(result, expected(model, ids, [[token, tokenizer.eos_token_id] for token in spaced]))


def test_a_thousand_labels_and_a_long_prefix_are_each_fed_once():
    labels, shared = [f" label {n}" for n in range(1000)], "the work of the licensor " * 120
    prompts = [shared + "a", shared + "b"]
    with passes_of(MODEL) as shapes:
        results = classify(MODEL, TOKENIZER, prompts, labels)
    rows = [TOKENIZER.encode(prompt) + TOKENIZER.encode(label) for prompt in prompts for label in labels]
    start = len(TOKENIZER.encode(shared)) - 2
    assert tokens_fed(shapes) == start + len(
        {tuple(row[start:n]) for row in rows for n in range(start + 1, len(row) + 1)}
    )
    assert sum(results[1].probabilities.values()) == pytest.approx(1)
    some = labels[::111]
    found = torch.tensor([results[1].probabilities[label] for label in some], dtype=torch.double).log().log_softmax(0)
    targets = [[*TOKENIZER.encode(label), TOKENIZER.eos_token_id] for label in some]
    assert torch.allclose(found, expected(MODEL, TOKENIZER.encode(prompts[1]), targets), atol=2e-3)


@pytest.mark.parametrize(
    ("template", "markers", "lead", "end"),
    [
        ("qwen3", ("<|im_end|>", "<think>", "</think>"), "<think>\n\n</think>\n\n", "<|im_end|>"),
        ("gemma3", ("<end_of_turn>",), "", "<end_of_turn>"),
        ("gptoss", ("<|channel|>", "<|message|>", "<|return|>"), "<|channel|>final<|message|>", "<|return|>"),
    ],
)
def test_a_label_stands_where_the_template_puts_an_answer(template, markers, lead, end):
    tokenizer = copy.deepcopy(small_tokenizer("bytes", markers))
    tokenizer.chat_template, tokenizer.bos_token = TEMPLATES[template], "<pad>"
    model = tiny_model(tokenizer, max_position_embeddings=4096)
    [result] = classify(model, tokenizer, chat(), ["yes", "no"])
    ids = tokenizer.encode(tokenizer.apply_chat_template(chat(), add_generation_prompt=True, tokenize=False))
    check(result, expected(model, ids + tokenizer.encode(lead), [tokenizer.encode(f"{x}{end}") for x in ("yes", "no")]))


def test_enums_and_literals():
    Mood = enum.Enum("Mood", {"GOOD": "good", "bad": 2})
    [plain], [members], [literal] = (
        classify(MODEL, TOKENIZER, chat(), labels)
        for labels in (["good", "bad"], Mood, Literal["good"] | Literal["bad"])
    )
    assert literal == plain and isinstance(members.label, Mood)
    assert members.probabilities == dict(zip(Mood, plain.probabilities.values(), strict=True))
    assert classify(MODEL, TOKENIZER, [], Mood) == []


def test_no_devices_are_mixed():
    model = place(tiny_model(TOKENIZER), "cuda:0", "cuda:1")
    with PretendDevices():
        results = classify(model, TOKENIZER, PROMPTS, LABELS)
    for result, expected in zip(results, classify(MODEL, TOKENIZER, PROMPTS, LABELS), strict=True):
        assert result.probabilities == pytest.approx(expected.probabilities, rel=1e-4)


@pytest.mark.parametrize(
    ("prompts", "labels", "message"),
    [
        ("a", ["x", "y", "x"], "'x' is a duplicate"),
        ("a", ["x", " "], "Label 1 is empty"),
        ("a", [], "labels is empty"),
        ("a", "xy", "list of strings"),
        ("a", [None], "must be a string"),
        (["a", {"prompt": "b", "temperature": 1}], ["x"], "Prompt 1: temperature"),
        ("q" * 3000, ["x"], "context has 2048"),
    ],
)
def test_bad_input(prompts, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        classify(MODEL, TOKENIZER, prompts, labels)


def test_a_real_model(real_model, tokenizer):
    questions = [chat(f"What colour is {thing}? Answer with one word.") for thing in ("grass", "the sky")]
    results = classify(real_model, tokenizer, questions, ["Blue", "Green", "Purple"])
    assert [result.label for result in results] == ["Green", "Blue"]
