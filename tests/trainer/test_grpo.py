"""grpo_rollout in TRL's real GRPOTrainer, in one process."""

import copy
import re
import sys

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from support import Prefer, chat, passes_of, small_tokenizer, tiny_model, tokens_fed
from trainer_support import PROMPTS, make_grpo
from transformers import ContinuousBatchingConfig
from trl.chat_template_utils import qwen3_chat_template

from hf_ext import Grammar, GrammarLogitsProcessor, GumbelWatermark, grpo_rollout
from tests.prompts.test_processors import vision  # noqa: F401

KEY = 0x1D2C3B4A59687766
DIGIT = Grammar.regex("License [0-9]; You may")
ROUTES = {
    "packed": {"fast": True},
    "scored": {"fast": True, "logprobs": True},
    "loop": {"fast": False},
    "continuous": {"continuous_batching_config": ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)},
}


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """For the tests that call a rollout and do not train."""
    return make_grpo(tmp_path_factory.mktemp("grpo"), None, max_completion_length=32)


def grouped(prompts, size=4):
    return [prompt for prompt in prompts for _ in range(size)]


def split(result, tokenizer=None):
    """Each rollout's text in the loss, and the rest."""
    decode = (tokenizer or small_tokenizer()).decode
    rows = [list(zip(*pair, strict=True)) for pair in zip(result["completion_ids"], result["env_mask"], strict=True)]
    return [tuple(decode([token for token, flag in row if flag == side]) for side in (1, 0)) for row in rows]


def distinct(rows):
    return len(set(map(tuple, rows)))


@pytest.mark.parametrize("prompts", [PROMPTS, [chat(prompt) for prompt in PROMPTS]], ids=["text", "chats"])
def test_rollouts_are_trls_own_where_sampling_leaves_no_choice(tmp_path, prompts):
    tokenizer = copy.deepcopy(small_tokenizer())
    tokenizer.chat_template += "{{ opening }}"
    settings = {"top_k": 1, "repetition_penalty": 1.5}
    settings["chat_template_kwargs"] = None if prompts is PROMPTS else {"opening": "Subject"}
    settings["generation_kwargs"] = {"suppress_tokens": list(range(300))}
    trainer = make_grpo(tmp_path, None, tokenizer=tokenizer, prompts=prompts, **settings)
    prompt_ids, completion_ids, *_ = trainer._generate(grouped(prompts))
    result = grpo_rollout(fast=True)(grouped(prompts), trainer)
    assert (result["prompt_ids"], result["completion_ids"]) == (prompt_ids, completion_ids)
    assert result["env_mask"] == [[1] * 8] * 12


def test_samples_follow_the_policy_at_the_trainers_temperature(tmp_path):
    trainer = make_grpo(tmp_path, None, temperature=0.6, max_completion_length=1)
    trainer.model.generation_config.update(do_sample=True, temperature=3.0, top_k=2, top_p=0.1)
    result = grpo_rollout()(["You may"] * 2000, trainer)
    expected = (trainer.model(torch.tensor(result["prompt_ids"][:1])).logits[0, -1] / 0.6).softmax(0) * 2000
    counts, common = (
        torch.bincount(torch.tensor(result["completion_ids"])[:, 0], minlength=len(expected)),
        expected > 20,
    )
    assert common.sum() > 5
    assert ((counts - expected).abs() < 4 * expected.sqrt())[common].all()


@pytest.mark.parametrize("sizes", [(4, 4), (3, 4, 1), (1, 1, 1)])
@pytest.mark.parametrize("fast", [True, False])
def test_each_entry_gets_one_rollout_of_its_own_prompt(trainer, sizes, fast):
    prompts = [prompt for prompt, size in zip(PROMPTS, sizes, strict=False) for _ in range(size)]
    result = grpo_rollout(fast=fast, max_new_tokens=6)(prompts, trainer)
    assert result["prompt_ids"] == small_tokenizer()(prompts)["input_ids"]
    assert distinct(result["completion_ids"]) == len(prompts)


@pytest.mark.parametrize("sizes", [(4, 4), (3, 5)])
def test_a_prompt_is_computed_once_for_its_group(trainer, sizes):
    texts = ["The License " * 20, "You may " * 20]
    with passes_of(trainer.model) as shapes:
        grpo_rollout(max_new_tokens=1)([texts[0]] * sizes[0] + [texts[1]] * sizes[1], trainer)
    assert tokens_fed(shapes) <= sum(map(len, small_tokenizer()(texts)["input_ids"])) + 8


@pytest.mark.parametrize("route", ROUTES)
def test_only_what_the_policy_chose_is_in_the_loss(trainer, route):
    result = grpo_rollout(grammar=DIGIT, **ROUTES[route])(grouped(PROMPTS[:2]), trainer)
    for (chosen, forced), completion in zip(split(result), result["hf_ext_completions"], strict=True):
        assert re.fullmatch(" ?[0-9]", chosen) and chosen in completion.parsed
        assert re.fullmatch("License ?; You may<eos>", forced)


def test_an_end_is_in_the_loss_only_if_the_text_could_go_on(trainer):
    tokenizer = small_tokenizer()
    options = {"logits_processor": [Prefer(tokenizer.eos_token_id)]}
    options["eos_token_id"] = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    for pattern, mask in (("[xyz]", [1, 0]), ("[xyz]+", [1, 1])):
        assert grpo_rollout(grammar=Grammar.regex(pattern), **options)(["You"], trainer)["env_mask"] == [mask]


@pytest.mark.parametrize("fast", [True, False])
def test_what_a_budget_forces_is_left_out(trainer, fast):
    options = {"reasoning": "think", "thinking_budget": 4, "thinking_lead_in": " So:", "fast": fast}
    options["sequence_bias"] = [[small_tokenizer().encode("x"), 100.0]]
    [(chosen, forced)] = split(grpo_rollout(**options)(["<think>"], trainer))
    assert set(chosen) == {"x"} and forced.strip() == "So:</think>"


def test_an_ending_that_the_limit_steers_is_left_out(trainer):
    options = {"grammar": Grammar.regex("[xz]+[0-9]"), "close_at_limit": True, "max_new_tokens": 6}
    options["sequence_bias"] = [[small_tokenizer().encode("x"), 100.0]]
    [(chosen, forced)] = split(grpo_rollout(**options)(["You"], trainer))
    assert chosen == "xxxx" and re.fullmatch("[0-9]", forced)  # with no EOS, so that TRL counts it as clipped


def test_rollouts_with_no_choice_warn_and_leave_the_weights_alone(tmp_path):
    trainer = make_grpo(tmp_path, grpo_rollout(grammar=Grammar.choice(["You"])), max_steps=1)
    before = copy.deepcopy(trainer.model)
    with pytest.warns(UserWarning, match="Every token of these rollouts was forced"):
        trainer.train()
    assert all(map(torch.equal, before.parameters(), trainer.model.parameters()))


def test_a_stop_string_is_no_truncation(tmp_path):
    rollout = grpo_rollout(stop="e", max_new_tokens=64)
    trainer = make_grpo(tmp_path, rollout, max_steps=1, mask_truncated_completions=True)
    trainer.train()
    [given], logged = trainer.reward_funcs[0].calls, trainer.state.log_history[0]
    completions = given["hf_ext_completions"]
    assert {completion.stop_string for completion in completions} == {"e"}
    assert given["ids"] == [[*c.token_ids, small_tokenizer().eos_token_id] for c in completions]
    assert logged["completions/clipped_ratio"] == 0
    assert logged["completions/mean_length"] == sum(len(c.token_ids) for c in completions) / 8


def test_no_eos_is_added_at_the_limit_or_past_the_context(tmp_path):
    tokenizer = small_tokenizer()
    trainer = make_grpo(tmp_path, None, tiny_model(tokenizer, "gpt2", n_positions=4), max_completion_length=3)
    for stop in ("xxx", None):
        result = grpo_rollout(
            grammar=Grammar.regex("[xz]+"), stop=stop, logits_processor=[Prefer(*tokenizer.encode("x"))]
        )(["x"], trainer)
        assert result["completion_ids"] == [tokenizer.encode("x") * 3]


def test_marked_rollouts_differ_in_a_group_and_between_calls_and_are_detected(trainer):
    mark = GumbelWatermark(KEY)
    rollout = grpo_rollout(watermark=mark, min_new_tokens=32)
    rows = [row for size in (4, 1, 1) for row in rollout(["You may"] * size, trainer)["completion_ids"]]
    assert distinct(rows) == 6
    assert all(mark.detect(row).p_value < 1e-4 for row in rows)


@pytest.mark.parametrize("ours", [True, False])
def test_a_watermark_in_the_config_marks_and_is_saved_without_its_key(tmp_path, ours):
    mark = GumbelWatermark(KEY)
    settings = {"generation_kwargs": {"watermarking_config": mark, "min_new_tokens": 32}, "max_completion_length": 32}
    trainer = make_grpo(tmp_path, grpo_rollout() if ours else None, max_steps=1, save_strategy="epoch", **settings)
    trainer.train()
    assert all(mark.detect(row).p_value < 1e-4 for row in trainer.reward_funcs[0].calls[0]["ids"])
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY.to_bytes(8, "little") not in saved and str(KEY).encode() not in saved
    loaded = torch.load(tmp_path / "checkpoint-1" / "training_args.bin", weights_only=False)
    assert "was not saved" in loaded.generation_kwargs["watermarking_config"]
    with pytest.raises(AttributeError):  # so it cannot pass unmarked text as marked
        make_grpo(tmp_path, None, generation_kwargs=loaded.generation_kwargs)
    with pytest.raises(TypeError, match="key_file"):
        torch.save(mark, tmp_path / "mark")


def test_a_run_repeats_from_its_seed_and_from_a_checkpoint(tmp_path):
    def rollouts(seed, checkpoint=None):
        settings = {"seed": seed, "save_strategy": "steps", "save_steps": 1}
        trainer = make_grpo(tmp_path / str(seed), grpo_rollout(), prompts=PROMPTS * 2, **settings)
        trainer.train(checkpoint)
        return [call["ids"] for call in trainer.reward_funcs[0].calls]

    whole = rollouts(1)
    assert rollouts(1, str(tmp_path / "1" / "checkpoint-1")) == whole[1:]
    assert whole == rollouts(1) != rollouts(2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "lora, checkpointing, bf16", "checkpointing, reuse"])
def test_reward_rises(tmp_path, kind):
    tokenizer = small_tokenizer()
    model = tiny_model(tokenizer, attention_dropout=0.1, use_cache=False)
    settings = {"max_steps": 12, "per_device_train_batch_size": 32, "num_generations": 16, "learning_rate": 0.03}
    settings |= {"gradient_checkpointing": "checkpointing" in kind, "bf16": "bf16" in kind, "temperature": 2.0}
    if "reuse" in kind:
        settings |= {"num_iterations": 2, "off_policy_mask_threshold": 0.5}
    extras = {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")} if "lora" in kind else {}
    rollout = grpo_rollout(grammar=Grammar.regex("[567]{2};"), fast=True)
    trainer = make_grpo(tmp_path, rollout, model, prompts=PROMPTS[:2], extras=extras, **settings)
    modes = []
    model.get_input_embeddings().register_forward_hook(
        lambda module, *_: modes.append((torch.is_grad_enabled(), module.training))
    )
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert rewards[0] < 1 and rewards[-1] > 1.5
    assert (False, False) in modes and (True, True) in modes and (True, False) not in modes
    assert model.model.layers[0].gradient_checkpointing == ("checkpointing" in kind)


def test_evaluation_has_its_own_group_size(tmp_path):
    extras = {"eval_dataset": Dataset.from_dict({"prompt": PROMPTS[:2]})}
    trainer = make_grpo(tmp_path, grpo_rollout(grammar=bool), extras=extras, num_generations_eval=1)
    assert trainer.evaluate()["eval_reward"] == 0
    [given] = trainer.reward_funcs[0].calls
    assert [type(completion.parsed) for completion in given["hf_ext_completions"]] == [bool, bool]


def test_a_vision_model_trains_on_rollouts_of_each_image(tmp_path, vision):  # noqa: F811
    model, processor = copy.deepcopy(vision)
    rows = {"prompt": [chat("Name it")] * 2, "image": [Image.new("RGB", (32, 32), name) for name in ("red", "blue")]}
    settings = {"top_k": 1, "max_completion_length": 4, "per_device_train_batch_size": 4, "num_generations": 2}
    trainer = make_grpo(tmp_path, None, model, processor, [chat()], shuffle_dataset=False, **settings)
    trainer.train_dataset = Dataset.from_dict(rows)
    own = trainer._generate_and_score_completions([row for row in trainer.train_dataset for _ in range(2)])
    trainer.rollout_func, trainer.args.max_steps = grpo_rollout(), 1
    trainer.train()
    theirs, ours = (call["ids"] for call in trainer.reward_funcs[0].calls)
    assert ours == theirs and distinct(ours) == 2
    assert trainer.state.log_history[0]["num_tokens"] == own["prompt_mask"].sum() + own["completion_mask"].sum()


def test_a_trainers_tools_are_shown_and_run(tmp_path):
    calls = []

    def switch(on: bool):
        """Turn the light on or off.

        Args:
            on: Which.
        """
        calls.append(on)
        return "done"

    tokenizer = copy.deepcopy(small_tokenizer(special=("<|im_start|>", "<|im_end|>")))
    tokenizer.chat_template, tokenizer.eos_token = qwen3_chat_template, "<|im_end|>"
    rollout = grpo_rollout(tool_choice="required", parallel_tool_calls=False)
    settings = {"max_completion_length": 128, "chat_template_kwargs": {"enable_thinking": False}}
    trainer = make_grpo(tmp_path, rollout, None, tokenizer, [chat()], {"tools": [switch]}, **settings)
    trainer._sync_tool_dicts, trainer._async_tool_dicts = [{"switch": switch}], [{}]
    with pytest.warns(UserWarning, match="The trainer has tools"):
        prompt_ids, *_ = trainer._generate([chat()])
    assert prompt_ids == trainer._tokenize_prompts([chat()])[0]
    assert calls in ([True], [False])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, r"GRPOConfig\(seed"),
        ({"num_return_sequences": 4}, r"GRPOConfig\(num_generations"),
        ({"temperature": 0.5}, r"GRPOConfig\(temperature"),
        ({"do_sample": False}, "Leave out do_sample=False"),
        ({"grammar": [bool]}, "one grammar"),
        ({"stop": [["a"]]}, "one list of stop strings"),
        ({"watermark": GumbelWatermark(KEY, variety=False)}, "variety=False"),
        ({"logits_processor": [GrammarLogitsProcessor(small_tokenizer(), DIGIT)]}, "Pass grammar="),
        ({"prompt_lookup_num_tokens": 3}, "prompt lookup"),
        ({"gramar": bool}, "gramar"),
    ],
)
def test_options_that_would_spoil_training_are_refused(trainer, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        grpo_rollout(**options)(["You may"], trainer)


def test_another_generator_is_refused(trainer, monkeypatch):
    monkeypatch.setattr(trainer, "use_vllm", True)
    with pytest.raises(ValueError, match="Leave use_vllm out"):
        grpo_rollout()(PROMPTS, trainer)


def test_without_trl_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl.models", None)
    with pytest.raises(ImportError, match='pip install "trl>='):
        grpo_rollout()
