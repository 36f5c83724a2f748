import collections

import pytest
import torch
import transformers
from scipy import stats
from support import DEVICES, chat, run, small_tokenizer, tiny_model, tokens_fed

from hf_ext import (
    Grammar,
    GrammarLogitsProcessor,
    GumbelWatermark,
    StopStringCriteria,
    ThinkingBudgetLogitsProcessor,
    fast_decode,
    generate,
)

TOKENIZER = small_tokenizer()
PROMPTS = ["a", "the work of the licensor", "one two"]
GRAMMARS = [
    Grammar.regex(r'\{"first name": "[a-z]{1,6}", "a much longer key": [0-9]{1,3}, "z": "[a-z ]{9}"\}'),
    Grammar.regex(r"[a-z]{2,9} and some forced words [0-9]{4} and more [a-z]{5}"),
    None,
]
MODES = {
    "greedy": {},
    "watermarked": {"do_sample": True, "temperature": 1.4, "top_p": 0.9, "watermarking_config": GumbelWatermark(5)},
}
ARCHITECTURES = {
    "llama": ("llama", {}),
    "eager": ("llama", {"attn_implementation": "eager"}),
    "sliding": ("mistral", {"sliding_window": 5}),
    "sliding-and-full": (
        "gemma3_text",
        {"sliding_window": 5, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "convolution-and-full": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "recurrent-and-full": (
        "jamba",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    ),
}


def both_loops(model, prompts=PROMPTS, **options):
    """Return each loop's rows and the shapes that it fed to the model."""
    results = []
    for loop in (None, fast_decode):
        shapes = []
        hook = model.get_input_embeddings().register_forward_hook(
            lambda _, ids, out, to=shapes: to.append(ids[0].shape)
        )
        torch.manual_seed(1)
        results += [run(model, TOKENIZER, prompts, custom_generate=loop, **{"max_new_tokens": 60} | options), shapes]
        hook.remove()
    return results


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_same_tokens_on_padded_batches(architecture, mode, device):
    model_type, settings = ARCHITECTURES[architecture]
    model = tiny_model(TOKENIZER, model_type, **settings).to(device)
    processors = [GrammarLogitsProcessor(TOKENIZER, GRAMMARS)]
    options = {"processors": processors, "criteria": [StopStringCriteria(TOKENIZER, "#")], **MODES[mode]}
    expected, plain, rows, shapes = both_loops(model, **options)
    assert rows == expected
    assert tokens_fed(shapes) < tokens_fed(plain), "no finished row left the batch"
    expected, slow, rows, fast = both_loops(
        model, "a", processors=[GrammarLogitsProcessor(TOKENIZER, GRAMMARS[0])], **MODES[mode]
    )
    assert rows == expected and len(fast) < len(slow)


def test_forced_tokens_share_one_pass():
    grammar = Grammar.regex("the first words [01] and then the rest of it [01] to the end")
    expected, _, rows, shapes = both_loops(
        tiny_model(TOKENIZER), ["a", "b c"], processors=[GrammarLogitsProcessor(TOKENIZER, grammar)]
    )
    assert rows == expected and len(expected[0]) > 20 and len(shapes) <= 4  # each digit, and the space before it


def test_a_budgets_closer_shares_one_pass():
    budget = ThinkingBudgetLogitsProcessor(TOKENIZER, 0, reasoning="think", lead_in="No time.")
    closing = len(TOKENIZER.encode("No time.</think>"))
    expected, _, rows, shapes = both_loops(
        tiny_model(TOKENIZER), "<think>", processors=[budget], max_new_tokens=closing + 2
    )
    assert rows == expected and len(shapes) == 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 2},
        {"min_new_tokens": 7, "sequence_bias": [[[TOKENIZER.eos_token_id], 50.0]]},
        {"bad_words_ids": [[70], [71, 72]], "suppress_tokens": list(range(300, 500))},
        {"max_new_tokens": 1},
        {"max_new_tokens": 11},
        {"renormalize_logits": True, "max_time": 1000.0},
    ],
    ids=lambda setting: next(iter(setting)),
)
@pytest.mark.filterwarnings("ignore:Another setting")
def test_same_tokens_with_each_tested_setting(setting, mode):
    processors = [GrammarLogitsProcessor(TOKENIZER, GRAMMARS)]
    expected, _, rows, _ = both_loops(tiny_model(TOKENIZER), processors=processors, **setting, **MODES[mode])
    assert rows == expected


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"top_k": 0}, {"top_k": 6, "top_p": 0.8}, {"top_k": 0, "min_p": 0.3}])
@pytest.mark.parametrize("architecture", ["llama", "sliding", "convolution-and-full"])
def test_same_distribution_without_a_watermark(settings, architecture):
    model_type, overrides = ARCHITECTURES[architecture]
    processors = [GrammarLogitsProcessor(TOKENIZER, Grammar.regex("[0-9]=the=[xy]"))]
    options = {"do_sample": True, "temperature": 1.5, "num_return_sequences": 300, "processors": processors}
    slow, _, fast, _ = both_loops(tiny_model(TOKENIZER, model_type, **overrides), ["a", "b c d"], **options, **settings)
    counts = [collections.Counter((i // 300, *row) for i, row in enumerate(rows)) for rows in (slow, fast)]
    common = [outcome for outcome, count in (counts[0] + counts[1]).items() if count >= 10]
    table = [[count[outcome] for outcome in common] for count in counts]
    assert len(common) > 3 and min(map(sum, table)) > 500
    assert stats.chi2_contingency(table).pvalue > 0.001


def test_a_streamer_sees_what_the_ordinary_loop_shows():
    class Recorder(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    seen = Recorder()
    both_loops(tiny_model(TOKENIZER), processors=[GrammarLogitsProcessor(TOKENIZER, GRAMMARS)], streamer=seen)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_max_time_ends_the_call():
    assert len(run(tiny_model(TOKENIZER), TOKENIZER, custom_generate=fast_decode, max_time=1e-9)[0]) == 1


def test_nan_logits_are_an_error():
    model = tiny_model(TOKENIZER)
    model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="NaN"):
        run(model, TOKENIZER, custom_generate=fast_decode, do_sample=True)


class OwnWarper(transformers.TopKLogitsWarper):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "prompt-lookup"),
        ({"logits_processor": [OwnWarper(3)]}, "OwnWarper"),
        ({"do_sample": True, "typical_p": 0.5}, "TypicalLogitsWarper"),
        (
            {"do_sample": True, "top_k": 0, "top_p": 0.5, "logits_processor": [transformers.MinPLogitsWarper(0.1)]},
            "order",
        ),
        ({"logits_processor": [transformers.TopKLogitsWarper(3, filter_value=0.0)]}, "unusual"),
        ({"stopping_criteria": [transformers.StopStringCriteria(TOKENIZER, "zz")]}, "stopping criterion"),
        ({"cache_implementation": "static"}, "not dynamic"),
        ({"use_cache": False}, "not dynamic"),
        ({"prefill_chunk_size": 1}, "chunks"),
    ],
)
def test_other_calls_use_the_ordinary_loop_or_raise(options, reason):
    def complete(fast):
        torch.manual_seed(0)
        return generate(model, TOKENIZER, "Hi", fast=fast, max_new_tokens=5, **options)

    model = tiny_model(TOKENIZER)
    assert complete("auto") == complete(False)
    with pytest.raises(ValueError, match=reason):
        complete(True)


def test_the_real_model_gives_the_same_completions(real_model, tokenizer):
    schema = {"properties": {"city": {"type": "string", "maxLength": 12}, "is_capital": {"type": "boolean"}}}
    schema |= {"type": "object", "required": ["city", "is_capital"], "additionalProperties": False}
    results = []
    for fast in (False, True):
        torch.manual_seed(0)
        prompts = [chat("Paris, in JSON."), chat("Describe Los Angeles in JSON.")]
        results.append(
            generate(real_model, tokenizer, prompts, grammar=schema, watermark=GumbelWatermark(1), fast=fast)
        )
    assert results[0] == results[1] and all(completion.valid for completion in results[0])
