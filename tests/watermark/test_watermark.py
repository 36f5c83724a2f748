import copy
import json
import math
import pickle
import warnings

import pytest
import torch
from scipy import stats
from support import DEVICES, run, small_tokenizer, tiny_model
from transformers import AutoModelForCausalLM, GenerationConfig

from hf_ext import GumbelLogitsProcessor, GumbelWatermark
from hf_ext.kernels.reference import context_streams, uniforms
from hf_ext.watermark.keys import derive_key

KEY = 9876543210123456789
TOKENIZER = small_tokenizer()


@pytest.fixture(scope="module")
def model():
    return tiny_model(TOKENIZER)


def keyed_token(key, context, scores):
    u = uniforms(context_streams(key, torch.tensor([context])), torch.arange(len(scores))[None])[0]
    return int((scores - (-u.log()).log()).argmax())


def picks(mark, ids, prompt_length=0, size=500):
    """One step of a user's own loop, with equal scores."""
    ids = torch.as_tensor(ids)
    return GumbelLogitsProcessor(mark, prompt_length=prompt_length)(ids, torch.zeros(len(ids), size)).argmax(1)


@pytest.mark.parametrize("algorithm", ["gumbel", "dual_key_gumbel"])
@pytest.mark.parametrize("mode", ["plain", "assisted", "lookup", "renormalised"])
def test_both_routes_and_all_modes_give_the_same_tokens(model, algorithm, mode):
    mark = GumbelWatermark(KEY, algorithm, alpha=0.4)
    assistant = tiny_model(TOKENIZER, seed=1)
    assistant.generation_config.num_assistant_tokens = 3
    options = {
        "plain": {},
        "assisted": {"assistant_model": assistant},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "renormalised": {"renormalize_logits": True},
    }[mode]

    def generate(**route):
        torch.manual_seed(3)
        return run(model, TOKENIZER, "a b a b a", do_sample=True, temperature=1.5, top_p=0.95, **route)

    expected = generate(watermarking_config=mark)
    assert generate(processors=[GumbelLogitsProcessor(mark)], **options) == expected
    assert generate(watermarking_config=mark, **options) == expected
    assert mark.detect(expected[0]).p_value < 1e-6


def test_the_pick_comes_after_temperature_and_truncation(model):
    inputs = TOKENIZER("the work", return_tensors="pt")
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 9, "max_new_tokens": 30, "output_logits": True}
    processors = [GumbelLogitsProcessor(GumbelWatermark(KEY, context_width=2, variety=False))]
    output = model.generate(**inputs, logits_processor=processors, return_dict_in_generate=True, **settings)
    new = output.sequences[0, inputs.input_ids.shape[1] :].tolist()
    contexts = [new[j - 2 : j] for j in range(2, len(new))]
    assert len(contexts) == 28
    for j, context in enumerate(contexts, 2):
        scores = output.logits[j][0] / 0.6
        scores[scores < scores.topk(9).values[-1]] = -math.inf
        assert context in contexts[: j - 2] or new[j] == keyed_token(KEY, context, scores)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["gumbel", "dual_key_gumbel"])
def test_over_keys_picks_follow_the_truncated_distribution(algorithm):
    model = tiny_model(TOKENIZER, num_hidden_layers=1)
    logits = torch.linspace(2, -2, 12)

    def fixed(input_ids, scores):
        scores = torch.full_like(scores, -math.inf)
        if input_ids.shape[1] == 1:  # the unmarked first token, so that all keys share one context
            return scores.index_fill(1, torch.tensor([50]), 0)
        scores[:, :12] = logits
        return scores

    settings = {"do_sample": True, "temperature": 1.7, "top_k": 8, "top_p": 0.85, "max_new_tokens": 2}
    counts = torch.zeros(12)
    for key in range(700):
        processors = [GumbelLogitsProcessor(GumbelWatermark(key, algorithm, context_width=1)), fixed]
        counts[model.generate(torch.tensor([[5]]), logits_processor=processors, **settings)[0, -1]] += 1
    top = (logits[:8].double() / 1.7).softmax(0)
    kept = top[top.cumsum(0) - top < 0.85]
    assert len(kept) == 6 and counts[6:].sum() == 0
    assert stats.chisquare(counts[:6].double(), 700 * kept / kept.sum()).pvalue > 0.01


def test_the_dual_key_coin_follows_alpha():
    context, zeros = [1, 2, 3, 4], torch.zeros(500)
    first, second = (keyed_token(derive_key(KEY, label), context, zeros) for label in ("key_a", "key_b"))
    tokens = picks(GumbelWatermark(KEY, "dual_key_gumbel", alpha=0.3), [context] * 2000)
    assert set(tokens.tolist()) == {first, second}
    assert stats.binomtest(int((tokens == second).sum()), 2000, 0.3).pvalue > 0.01


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("prompt", "output", "settings", "marked"),
    [
        ([7, 8, 9], [1], {}, False),  # the prompt never enters a context
        ([7, 8, 9], [1, 2], {}, True),
        ([], [1, 2, 3, 1, 2], {}, False),
        ([], [1, 1, 1], {}, False),
        ([], [1, 2, 3, 1, 2], {"deduplicate_contexts": "none"}, True),
        ([], [1, 2, 3, 1, 2], {"deduplicate_contexts_max_history": 3}, False),
        ([], [1, 2, 3, 1, 2], {"deduplicate_contexts_max_history": 2}, True),
        ([], [1, 2, 3, 1, 2], {"deduplicate_contexts_max_history": None}, False),
        ([1, 2, 3], [1, 2], {}, True),
        ([1, 2, 3], [1, 2], {"deduplicate_contexts": "all"}, False),
        ([1], [2, 1, 2], {"deduplicate_contexts": "all"}, False),
    ],
)
def test_which_positions_are_marked(prompt, output, settings, marked):
    tokens = set(picks(GumbelWatermark(KEY, context_width=2, **settings), [prompt + output] * 20, len(prompt)).tolist())
    assert tokens == {keyed_token(KEY, output[-2:], torch.zeros(500))} if marked else len(tokens) > 15


def test_no_fixed_cycle():
    processor, ids = (
        GumbelLogitsProcessor(GumbelWatermark(KEY, context_width=1), prompt_length=0),
        torch.zeros(1, 0).long(),
    )
    for _ in range(200):
        ids = torch.cat([ids, processor(ids, torch.zeros(1, 8)).argmax(1, keepdim=True)], dim=1)
    tail = ids[0, 100:].tolist()
    assert all(tail[period:] != tail[:-period] for period in range(1, 50))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_devices_and_dtypes_agree(device, dtype):
    ids, scores = torch.randint(99, (30, 4)), torch.randint(-8, 8, (30, 777)) / 4
    result = GumbelLogitsProcessor(GumbelWatermark(KEY), prompt_length=0)(ids.to(device), scores.to(device, dtype))
    assert result.dtype == dtype and (result.isfinite().sum(1) == 1).all()
    assert result.argmax(1).tolist() == [keyed_token(KEY, *pair) for pair in zip(ids.tolist(), scores, strict=True)]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"do_sample": False}, "do_sample=True"),
        ({"do_sample": True, "top_k": 1}, "top_k=1"),
        ({"do_sample": True, "num_beams": 2}, "num_beams=1"),
        ({"do_sample": True, "processors": [GumbelLogitsProcessor(GumbelWatermark(1))]}, "two different"),
    ],
)
def test_calls_that_cannot_be_marked_are_refused(model, options, fix):
    with pytest.raises(ValueError, match=fix):
        run(model, TOKENIZER, watermarking_config=GumbelWatermark(KEY), **options)


def test_a_foreign_assistant_needs_permission(model):
    other = copy.copy(small_tokenizer("sentencepiece"))
    options = {"assistant_model": tiny_model(other), "assistant_tokenizer": other, "do_sample": True}
    with pytest.raises(ValueError, match="allow_target_only_watermarking"):
        model.generate(torch.tensor([[70]]), tokenizer=TOKENIZER, watermarking_config=GumbelWatermark(KEY), **options)


def test_output_scores_warns(model):
    with pytest.warns(UserWarning, match="output_logits"):
        run(model, TOKENIZER, watermarking_config=GumbelWatermark(KEY), do_sample=True, output_scores=True)


def test_scores_with_nothing_allowed_still_fail(model):
    processors = [GumbelLogitsProcessor(GumbelWatermark(KEY)), lambda input_ids, scores: scores - math.inf]
    with pytest.raises(RuntimeError, match="probability"):
        run(model, TOKENIZER, processors=processors, do_sample=True)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"key": KEY, "key_file": "k"},
        {"key": -KEY},
        {"key": KEY * 2},
        {"key": str(KEY)},
        {"key": float(KEY)},
        {"key": True},
        {"key_file": str(KEY)},
        {"key_file": KEY},
        {"key": 1, "algorithm": KEY},
        {"key": KEY, "algorithm": "synthid"},
        {"key": KEY, "alpha": 1.1},
        {"key": KEY, "alpha": math.nan},
        {"key": KEY, "context_width": 0},
        {"key": KEY, "deduplicate_contexts": True},
        {"key": KEY, "deduplicate_contexts_max_history": 0},
        {"key": KEY, "prf": "sha256"},
        {"key": KEY, "allow_target_only_watermarking": "no"},
        {"key": KEY, "variety": "always"},
        {"key": 1, "variety": KEY},
        {"key": KEY, "enforce": "yes"},
    ],
)
def test_bad_settings_are_refused_without_the_key(arguments):
    with pytest.raises((ValueError, TypeError)) as error:
        GumbelWatermark(**arguments)
    assert str(KEY)[:8] not in str(error.value)


@pytest.mark.parametrize("enforce", [False, True])
def test_all_of_vllms_settings_are_accepted(enforce, tmp_path):
    (tmp_path / "key").write_text(str(KEY))
    settings = {"key": None, "key_file": tmp_path / "key", "algorithm": "gumbel", "alpha": 0.1, "context_width": 4}
    settings |= {"deduplicate_contexts": "single_turn", "deduplicate_contexts_max_history": 8192, "prf": "philox"}
    mark = GumbelWatermark(**settings, allow_target_only_watermarking=False, enforce=enforce)
    assert pickle.loads(pickle.dumps(mark)).enforce is enforce
    assert mark.detect(range(50)) == GumbelWatermark(KEY).detect(range(50))


def test_risky_settings_warn():
    for setting in (
        {"context_width": 17},
        {"deduplicate_contexts": "none"},
        {"deduplicate_contexts_max_history": 1023},
    ):
        with pytest.warns(UserWarning, match=next(iter(setting))) as caught:
            GumbelWatermark(KEY, **setting)
        assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        GumbelWatermark(2**64 - 1, context_width=16, deduplicate_contexts_max_history=1024)


@pytest.mark.parametrize("form", ["{}", "{}\n", " {}\r\n\r\n", "\ufeff{}\r\n"])
def test_key_files(tmp_path, form):
    (tmp_path / "key").write_bytes(form.format(KEY).encode())
    assert GumbelWatermark(key_file=tmp_path / "key") == GumbelWatermark(KEY) != GumbelWatermark(KEY + 1)


@pytest.mark.parametrize("text", ["", f"{KEY} 1", f"-{KEY}", f"+{KEY}", "1_000", "１２", str(2**64), "0" * 21, "0x10"])
def test_bad_key_files(tmp_path, text):
    (tmp_path / "key").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match="must hold only") as error:
        GumbelWatermark(key_file=tmp_path / "key")
    assert str(KEY) not in str(error.value)


def test_the_key_is_never_shown_or_saved(tmp_path):
    mark, model = GumbelWatermark(KEY), tiny_model(TOKENIZER)
    config = GenerationConfig(do_sample=True, watermarking_config=mark)
    run(model, TOKENIZER, generation_config=config)
    model.generation_config.update(do_sample=True, watermarking_config=mark)
    assert mark.detect(run(model, TOKENIZER)[0]).is_watermarked
    model.save_pretrained(tmp_path)
    picker = GumbelLogitsProcessor(mark)._picker
    shown = [mark, vars(mark), dict(mark), mark.to_json_string(), config, config.to_dict(), vars(picker)]
    assert str(KEY) not in repr(shown) + repr(mark._scheme.noise_rule(0, 0))
    assert all(str(KEY).encode() not in path.read_bytes() for path in tmp_path.iterdir())
    assert json.loads((tmp_path / "generation_config.json").read_text())["watermarking_config"] is None
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.watermarking_config is None


def test_pickles_hold_the_key_files_name_only(tmp_path):
    with pytest.raises(TypeError, match="key_file"):
        pickle.dumps(GumbelWatermark(KEY))
    (tmp_path / "key").write_text(str(KEY))
    mark = GumbelWatermark(key_file=tmp_path / "key", context_width=3)
    assert KEY.to_bytes(8, "little") not in pickle.dumps(mark)
    assert pickle.loads(pickle.dumps(mark)) == mark
    with pytest.raises(AttributeError, match="immutable"):
        mark.context_width = 2


# Computed with `openssl dgst -sha256 -mac HMAC`.
@pytest.mark.parametrize(
    ("master", "label", "key"),
    [
        (42, "acme", 0x4F971826AF54F11C),
        (2**64 - 1, "Zürich/2026", 0x96F58346EE776630),
        (0, "key_a", 0x8620262626FE4F82),
    ],
)
def test_derived_keys_are_pinned(tmp_path, master, label, key):
    derived = GumbelWatermark(master, context_width=3, variety=True).derive(label)
    assert derived == GumbelWatermark(key, context_width=3, variety=True)
    derived.write_key_file(tmp_path / "key")
    assert (tmp_path / "key").read_text() == f"{key}\n" and (tmp_path / "key").stat().st_mode & 0o077 == 0
    with pytest.raises(FileExistsError):
        derived.write_key_file(tmp_path / "key")


def test_labels_differ_in_all_but_their_unicode_form():
    derive = GumbelWatermark(KEY).derive
    assert derive("Zu\u0308rich") == derive("Zürich") not in [derive("zürich"), derive("Zürich "), derive("Zurich")]


@pytest.mark.parametrize("label", ["", b"acme", None, KEY, "\ud800"])
def test_bad_labels(label):
    with pytest.raises((ValueError, TypeError)) as error:
        GumbelWatermark(KEY).derive(label)
    assert str(KEY)[:8] not in str(error.value)


def test_a_derived_mark_pickles_without_a_key(tmp_path):
    (tmp_path / "key").write_text(str(KEY))
    mark = GumbelWatermark(key_file=tmp_path / "key", variety=False).derive("acme").derive("May")
    assert pickle.loads(pickle.dumps(mark)) == mark
    assert mark._scheme.key.to_bytes(8, "little") not in pickle.dumps(mark)
    with pytest.raises(TypeError, match="key_file"):
        pickle.dumps(GumbelWatermark(KEY).derive("acme"))
