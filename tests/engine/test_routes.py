"""Each request takes the route that is right for it, whatever its neighbours and whatever was added to the model."""

import pytest
import torch
from architectures import tiny
from peft import LoraConfig, get_peft_model
from support import batching, ids_of, passes_of, run, small_tokenizer, tiny_model
from transformers import AttentionInterface, AttentionMaskInterface, LogitsProcessor, modeling_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hf_ext import classify, fast_decode, generate, stream

TOKENIZER = small_tokenizer()
PROMPTS = ["a b", "the work of the licensor and the", "the work of the licensor or one"]
OPTIONS = {"max_new_tokens": 8, "suppress_tokens": [TOKENIZER.eos_token_id]}


def alone(model, **options):
    return [run(model, TOKENIZER, prompt, **OPTIONS | options)[0] for prompt in PROMPTS]


def is_packed(shapes):
    return shapes[-1][0] == 1


def test_only_the_request_that_needs_the_loop_takes_it():
    model = tiny_model(TOKENIZER)
    requests = [{"prompt": "a", "temperature": 1 + n / 9} for n in range(12)] + [{"prompt": "b", "typical_p": 0.5}]
    options = OPTIONS | {"do_sample": True, "seed": 0}
    with passes_of(model) as shapes:
        ours = generate(model, TOKENIZER, requests, **options)
    assert ours == generate(model, TOKENIZER, requests, fast=False, **options) and len(shapes) <= 2 * 8


def add_to_last(_, __, output):
    output[:, -1] += 3


def add_in_steps(_, __, output):
    return output + 3 if output.shape[1] == 1 else None


HOOKS = {
    "everywhere": (lambda _, __, output: output + 3, True),
    "at the last position": (add_to_last, False),
    "after the prompt": (add_in_steps, False),
    "at a late position": (lambda _, __, output: output.index_fill(1, torch.arange(output.shape[1])[20:], 3), False),
}


@pytest.mark.filterwarnings("ignore:This call asks for hf_ext")
@pytest.mark.parametrize("how", ["generate", "stream", "fast_decode", "classify"])
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_changes_values_gives_the_tokens_of_the_loop(name, how):
    model, (hook, packs) = tiny_model(TOKENIZER), HOOKS[name]
    with model.model.layers[0].register_forward_hook(hook), passes_of(model) as shapes:
        expected = alone(model)
        if how == "generate":
            assert ids_of(generate(model, TOKENIZER, PROMPTS, **OPTIONS)) == expected and is_packed(shapes) == packs
        elif how == "stream":
            deltas = list(stream(model, TOKENIZER, PROMPTS, **OPTIONS))
            texts = ["".join(delta.content for delta in deltas if delta.index == n) for n in range(3)]
            assert texts == [done.content for done in generate(model, TOKENIZER, PROMPTS, fast=False, **OPTIONS)]
        elif how == "fast_decode":
            assert run(model, TOKENIZER, PROMPTS, custom_generate=fast_decode, **OPTIONS) == expected
        else:
            together = classify(model, TOKENIZER, PROMPTS, ["x", "y z"])
            for result, prompt in zip(together, PROMPTS, strict=True):
                [own] = classify(model, TOKENIZER, prompt, ["x", "y z"])
                assert result.probabilities == pytest.approx(own.probabilities, rel=1e-3)


def test_an_attention_function_of_the_users_is_called(monkeypatch):
    def halved(module, query, *args, **kwargs):
        return sdpa_attention_forward(module, query / 2, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "halved", halved)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "halved", sdpa_mask)
    model = tiny_model(TOKENIZER, attn_implementation="halved")
    assert ids_of(generate(model, TOKENIZER, PROMPTS, **OPTIONS)) == alone(model) != alone(tiny_model(TOKENIZER))


@pytest.mark.parametrize(("name", "packs"), [("gemma2", False), ("llama", True)])
def test_flash_attention_is_replaced_only_by_its_equal(name, packs, monkeypatch):
    def flash(*args, softcap=None, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)

    flash.__module__, model = "transformers.integrations.flash_attention", tiny(name)
    monkeypatch.setitem(modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", flash)
    model.config._attn_implementation = "sdpa"
    with passes_of(model) as shapes:
        generate(model, TOKENIZER, PROMPTS, **OPTIONS)
    assert is_packed(shapes) == packs


def test_asking_for_the_engine_where_it_cannot_run_warns():
    model = tiny("bloom")
    with pytest.warns(UserWarning, match="runs in transformers' loop: its attention"):
        assert ids_of(generate(model, TOKENIZER, PROMPTS, fast=True, **OPTIONS)) == alone(model)
    with pytest.warns(UserWarning, match="runs in transformers' loop"):
        assert run(model, TOKENIZER, PROMPTS, custom_generate=fast_decode, **OPTIONS) == alone(model)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "deepseek_v3"])
def test_an_adapter_for_each_request(name):
    linear = {key.rpartition(".")[2] for key, module in tiny(name).named_modules() if type(module) is torch.nn.Linear}
    targets = list(linear - ({"gate_proj", "up_proj", "down_proj"} if name == "deepseek_v3" else set()))
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=targets, lora_alpha=32)
    model, names = get_peft_model(tiny(name), config, "one").eval(), ["one", "__base__", "two"]
    model.add_adapter("two", config)
    model.eval()
    expected = [alone(model, adapter_names=[adapter])[n] for n, adapter in enumerate(names)]
    assert expected[1:] != alone(model)[1:]
    with passes_of(model) as shapes:
        assert ids_of(generate(model, TOKENIZER, PROMPTS, adapter_names=names, **OPTIONS)) == expected
    assert len(shapes) <= (24 if name == "deepseek_v3" else 8)
    requests = [{"prompt": prompt, "adapter_names": adapter} for prompt, adapter in zip(PROMPTS, names, strict=True)]
    assert ids_of(generate(model, TOKENIZER, [*requests, PROMPTS[2]], **OPTIONS)) == [*expected, alone(model)[2]]
    assert ids_of(generate(model, TOKENIZER, requests, fast=False, **OPTIONS)) == expected
    with pytest.raises(ValueError, match="no adapter 'three'"):
        generate(model, TOKENIZER, "a", adapter_names="three")


class OpenAIsPenalties(LogitsProcessor):
    def __init__(self, start):
        self.start = start

    def __call__(self, input_ids, scores):
        counts = torch.bincount(input_ids[0, self.start :], minlength=scores.shape[1])
        return scores - 0.7 * (counts > 0) - 1.5 * counts


@pytest.mark.parametrize("route", [{"fast": True}, {"fast": False}, batching()], ids=["ours", "loop", "continuous"])
def test_presence_and_frequency_penalties(route):
    model, options = tiny_model(TOKENIZER, initializer_range=0.1), OPTIONS | {"max_new_tokens": 30}
    options |= {"sequence_bias": {(n,): 3.0 for n in range(30, 35)}, "repetition_penalty": 1.1}
    expected = [
        run(model, TOKENIZER, p, processors=[OpenAIsPenalties(len(TOKENIZER.encode(p)))], **options)[0] for p in PROMPTS
    ]
    ours = generate(model, TOKENIZER, PROMPTS, presence_penalty=0.7, frequency_penalty=1.5, **options, **route)
    assert ids_of(ours) == expected != alone(model, **options)
    with pytest.raises(ValueError, match="presence_penalty must be a number from -2 to 2"):
        generate(model, TOKENIZER, {"prompt": "a", "presence_penalty": 3})


def test_continuous_batching_restores_the_attention_and_keeps_autocast(monkeypatch):
    model, modes = tiny_model(TOKENIZER, attn_implementation="eager"), set()
    with (
        torch.autocast("cpu", torch.bfloat16),
        model.register_forward_hook(lambda *_: modes.add(torch.is_autocast_enabled("cpu"))),
    ):
        generate(model.bfloat16(), TOKENIZER, "a", max_new_tokens=2, **batching())
    assert modes == {True}

    def fail(manager):
        manager.model.set_attn_implementation("sdpa")
        raise ZeroDivisionError

    monkeypatch.setattr("transformers.generation.continuous_batching.ContinuousBatchingManager.warmup", fail)
    with pytest.raises(ZeroDivisionError):
        generate(model, TOKENIZER, "a", **batching())
    assert model.config._attn_implementation == "eager"
