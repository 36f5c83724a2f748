"""Detection with a model as judge: power, honest p-values, windows and misfits."""

import copy
import math

import numpy as np
import pytest
import torch
from detect_support import ALGORITHMS, KEY, PROSE, human_ids, marked, writer
from scipy import stats
from support import DEVICES, load_tokenizer, small_tokenizer, tiny_model

from hf_ext import GumbelWatermark
from hf_ext.watermark.judge import rank_candidates
from hf_ext.watermark.key_groups import group_keys
from hf_ext.watermark.mark import scheme_of
from hf_ext.watermark.null_law import log_lattice_tail
from hf_ext.watermark.race import Race
from hf_ext.watermark.reading import read
from hf_ext.watermark.writer import fit_temperatures

pytestmark = pytest.mark.filterwarnings("ignore:The model predicts almost none")


def evidence(rows, model, algorithm="gumbel"):
    mark = GumbelWatermark(KEY, algorithm)
    return np.array([-mark.detect(ids, small_tokenizer(), model=model).log10_p_value for ids in rows])


def candidates_of(ids, tokenizer, judge, prompt=None):
    reading = read(ids, tokenizer, 4)
    return rank_candidates(reading.ids, reading.markable, tokenizer, judge, prompt)


@pytest.mark.slow
def test_a_real_model_finds_more_in_short_text_and_yet_more_with_the_prompt(real_model, tokenizer):
    mark = GumbelWatermark(KEY)
    chats = [[{"role": "user", "content": f"Describe {topic}."}] for topic in ("rain", "Paris", "a cat", "tea")]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    options = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "min_new_tokens": 40, "max_new_tokens": 40}
    output = real_model.generate(**inputs, **options, watermarking_config=mark)
    texts = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :])
    judged = [mark.detect(text, tokenizer, model=real_model) for text in texts]
    assert all(found.is_watermarked for found in judged)
    standard = sum(mark.detect(text, tokenizer).log10_p_value for text in texts)
    assert sum(found.log10_p_value for found in judged) < 1.3 * standard
    prompted = [mark.detect(x, tokenizer, model=real_model, prompt=chat) for x, chat in zip(texts, chats, strict=True)]
    assert sum(found.log10_p_value for found in prompted) < 1.15 * sum(found.log10_p_value for found in judged)


def test_every_form_of_a_prompt_gives_one_result():
    tokenizer, chat = small_tokenizer(), [{"role": "user", "content": "the work"}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text)
    judge = tiny_model(tokenizer, initializer_range=0.2)
    row = judge.generate(torch.tensor([ids]), do_sample=True, top_k=9, max_new_tokens=30)[0, len(ids) :][:20]
    forms = chat, text, ids, torch.tensor([tokenizer.pad_token_id] * 3 + ids), ids[9:], None
    found = [GumbelWatermark(KEY).detect(row, tokenizer, model=judge, prompt=form) for form in forms]
    assert found[0] == found[1] == found[2] == found[3] not in found[4:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": [5], "model": None}, "Pass model="),
        ({"prompt": "a", "tokenizer": None}, "needs the tokenizer"),
        ({"prompt": ""}, "empty"),
        ({"prompt": ["a", "b"]}, "one string"),
        ({"prompt": {"prompt": "a"}}, "one string"),
        ({"prompt": [{"content": "a"}]}, "role"),
        ({"prompt": [9999]}, "beyond the model's vocabulary"),
    ],
)
def test_bad_prompts(options, message):
    with pytest.raises(ValueError, match=message):
        GumbelWatermark(KEY).detect([5] * 9, **{"tokenizer": small_tokenizer(), "model": writer()} | options)


def test_a_long_prompt_is_read_as_far_as_the_context_allows_and_its_logits_are_not_kept():
    judge, sizes = copy.deepcopy(writer()), []
    judge.config.max_position_embeddings = 900
    judge.register_forward_hook(
        lambda _, args, given, out: sizes.append((given["input_ids"].shape[1], out.logits.shape[1])), with_kwargs=True
    )
    for length in (700, 2000):
        candidates_of(marked()[0][:100], None, judge, human_ids()[:length])
    assert sizes == [(800, 97), (900 - 128 + 100, 97)]


def test_the_temperature_is_fitted_to_each_part_of_a_text():
    rng, temperatures = np.random.default_rng(0), np.repeat([0.5, 0.8, 1.2], 400)
    logits = -np.sort(-2 * rng.normal(size=(len(temperatures), 33)))
    picks = (logits / temperatures[:, None] + rng.gumbel(size=logits.shape)).argmax(1)
    rows = np.array([[row[pick], *np.delete(row, pick)] for row, pick in zip(logits, picks, strict=True)])
    assert np.median(fit_temperatures(rows).reshape(3, -1), axis=1) == pytest.approx([0.5, 0.8, 1.2], rel=0.15)


def test_a_judge_keeps_its_power_at_any_temperature():
    """Scaling the judge's logits is the same as a writer's using another temperature."""
    found = []
    for temperature in (0.4, 0.7, 1.4):
        judge = copy.deepcopy(writer())
        judge.lm_head.weight.data *= temperature / 0.7
        found.append(evidence(marked(), judge).sum())
    assert min(found) > 0.97 * found[1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_writer_as_judge_beats_the_standard_score(algorithm):
    rows = [ids[:60] for ids in marked(algorithm)]
    assert (evidence(rows, writer(), algorithm) > evidence(rows, None, algorithm)).all()


def test_tokens_of_the_second_key_count():
    mark = GumbelWatermark(KEY, "dual_key_gumbel", alpha=1)
    options = {"do_sample": True, "temperature": 0.7, "min_new_tokens": 80, "max_new_tokens": 80}
    ids = writer().generate(torch.tensor([[300]]), **options, watermarking_config=mark)[0, 1:]
    assert GumbelWatermark(KEY, "dual_key_gumbel", alpha=0.5).detect(ids, model=writer()).p_value < 1e-6
    assert GumbelWatermark(KEY, "dual_key_gumbel", alpha=0).detect(ids, model=writer()).p_value > 1e-2


def test_edits_and_a_clueless_judge_do_not_backfire():
    edited = [[7 if at % 10 == 9 else token for at, token in enumerate(ids)] for ids in marked()]
    assert evidence(edited, writer()).mean() > evidence(edited, None).mean()
    with pytest.warns(UserWarning, match="predicts almost none"):
        clueless = evidence(marked(), writer(seed=5))
    assert (clueless == evidence(marked(), None)).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", ["likely", "unlikely", "repetitive", "three tokens", "prompted"])
def test_p_values_are_honest_under_many_keys(kind, algorithm):
    likely = marked()[0]  # to every other key, unmarked text that the judge predicts well
    ids = {"likely": likely, "unlikely": human_ids()[:80], "repetitive": likely[:15] * 9, "three tokens": likely[:7]}
    text, prompt = (likely, [300]) if kind == "prompted" else (ids[kind], None)
    race = Race(read(text, None, 4), candidates_of(text, None, writer(), prompt))
    [group] = group_keys({key: scheme_of(GumbelWatermark(key, algorithm)) for key in range(3000)})
    scores = np.sort(race.scores(group).sum(1))
    for score in scores[[1500, -300, -30, -3]]:
        claimed = math.exp(race.log_p_value(group, score))
        assert stats.binomtest(int((scores >= score).sum()), len(scores), claimed).pvalue > 1e-3


@pytest.mark.parametrize("counts", [(1, 0, 0), (2, 1, 0), (9, 14, 30)])
def test_lattice_tail_matches_direct_convolution(counts):
    laws = np.array([[0.97, 0.02, 0, 0, 0, 0.01], [0, 0.2, 0.3, 0.5, 0, 0], [0.5, 0.3, 0.1, 0.09, 0.0099, 0.0001]])
    law = np.ones(1)
    for term in np.repeat(laws, counts, axis=0):
        law = np.convolve(law, term)
    for total in range(np.flatnonzero(law)[-1] + 1):
        expected = pytest.approx(math.log(law[total:].sum()), abs=1e-7)
        assert log_lattice_tail(total, laws, np.array(counts)) == expected


def test_lattice_tail_does_not_underflow():
    expected = np.logaddexp.reduce(stats.binom.logpmf(np.arange(70_000, 100_001), 100_000, 0.5))
    assert log_lattice_tail(70_000, np.array([[0.5, 0.5]]), np.array([100_000])) == pytest.approx(expected, abs=1e-6)


def test_log10_p_value_outlives_p_value():
    ids = [token for row in marked(rows=32) for token in row]
    for model in (None, writer()):
        found = GumbelWatermark(KEY).detect(ids, model=model)
        assert found.p_value == 0 and -1e4 < found.log10_p_value < -324


@pytest.mark.parametrize("ids", [[], [5, 6], [5, 6, 7, 8, 9]])
def test_next_to_no_text_is_too_short(ids):
    found = GumbelWatermark(KEY).detect(ids, model=writer())
    assert found.too_short and found.num_scored_tokens == max(len(ids) - 4, 0) and len(found.token_scores) == len(ids)


def test_text_that_the_judge_is_sure_of_is_too_short():
    sure, mark = copy.deepcopy(writer()), GumbelWatermark(KEY + 1)
    with torch.no_grad():
        sure.lm_head.weight *= 1000
    ids = sure.generate(torch.tensor([[300]]), do_sample=False, max_new_tokens=100)[0]
    found = mark.detect(ids, model=sure)
    assert found.num_scored_tokens > 20 and found.too_short
    assert not mark.detect(marked()[0][: 4 + found.num_scored_tokens], model=writer()).too_short


@pytest.mark.parametrize(("context", "length", "passes"), [(2048, 300, 1), (2048, 1200, 3), (32, 100, 4)])
def test_long_text_is_read_in_bounded_windows(context, length, passes):
    judge, sizes = copy.deepcopy(writer()), []
    judge.config.max_position_embeddings = context
    judge.register_forward_hook(lambda _, args, given, out: sizes.append(given["input_ids"].shape[1]), with_kwargs=True)
    candidates_of(human_ids()[:length], None, judge)
    assert len(sizes) == passes and max(sizes) <= min(context, 512)


def test_windows_keep_each_token_with_its_own_logits():
    tokenizer = small_tokenizer()
    # Without layers a model sees only the last token, so windows can change nothing.
    whole, windowed = (tiny_model(tokenizer, num_hidden_layers=0, max_position_embeddings=n) for n in (512, 24))
    ids = whole.generate(torch.tensor([[9]]), do_sample=True, min_new_tokens=150, max_new_tokens=150, use_cache=False)
    ids = ids[0].tolist()
    candidates, expected = (candidates_of(ids, tokenizer, judge) for judge in (windowed, whole))
    assert (candidates.tokens == expected.tokens).all()
    assert candidates.log_odds == pytest.approx(expected.log_odds, abs=1e-4, nan_ok=True)
    best = whole(torch.tensor([ids])).logits[0].argmax(1).numpy()[candidates.positions - 1]
    assert (candidates.tokens[:, :2] == best[:, None]).any(1).all()


def test_a_judge_in_training_is_deterministic_and_left_as_it_was():
    judge = tiny_model(small_tokenizer(), "gpt2", resid_pdrop=0.5).train()
    judge.transformer.h[0].eval()
    modes = [module.training for module in judge.modules()]
    first, second = (candidates_of(human_ids()[:20], None, judge) for _ in range(2))
    assert (first.tokens == second.tokens).all()
    assert [module.training for module in judge.modules()] == modes


@pytest.mark.parametrize("device", DEVICES)
def test_a_half_precision_judge_works(device):
    judge = copy.deepcopy(writer()).to(device, torch.bfloat16)
    assert evidence(marked()[:2], judge) == pytest.approx(evidence(marked()[:2], writer()), rel=0.1)


def test_broken_logits_are_an_error():
    judge = copy.deepcopy(writer())
    judge.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(ValueError, match="not finite"):
        evidence(marked(), judge)


@pytest.mark.parametrize("method", ["detect", "locate"])
def test_a_judge_with_another_vocabulary_is_an_error(method, tokenizer, model):
    run, gpt2 = getattr(GumbelWatermark(KEY), method), load_tokenizer("openai-community/gpt2")
    for misfit in ((gpt2, model), (tokenizer, tiny_model(gpt2)), (small_tokenizer(), model), (tokenizer, writer())):
        with pytest.raises(ValueError, match="does not fit the tokenizer"):
            run("a", misfit[0], model=misfit[1])
    with pytest.raises(ValueError, match="beyond the model's vocabulary"):
        run([5, 9999], model=writer())
    with pytest.raises(TypeError, match="causal language model"):
        run([5], model=model.model)


def test_a_padded_vocabulary_fits():
    judge = tiny_model(small_tokenizer(), vocab_size=640)
    assert GumbelWatermark(KEY).detect(PROSE[400:600], small_tokenizer(), model=judge).num_scored_tokens > 40


def test_a_tokenizer_with_added_chat_tokens_fits():
    extended = small_tokenizer(special=("<|im_start|>", "<|im_end|>"))
    assert len(extended) > writer().config.vocab_size
    assert GumbelWatermark(KEY).detect(marked()[0], extended, model=writer()).is_watermarked
