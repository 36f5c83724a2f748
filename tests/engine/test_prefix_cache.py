import contextlib
import gc
import weakref

import pytest
import torch
from architectures import tiny
from peft import LoraConfig, get_peft_model
from support import passes_of, small_tokenizer, tiny_model

from hf_ext import PrefixCache, generate

TOKENIZER = small_tokenizer()
SYSTEM = list(range(100, 160))


def first_pass(model, ids, cache):
    """Check the answer against an uncached one, and return how many of the prompt's tokens were computed."""
    request = {"input_ids": ids, "max_new_tokens": 5, "max_time": 99}  # a clock rules out drafts
    with passes_of(model) as shapes:
        [done] = generate(model, TOKENIZER, request, prefix_cache=cache)
    assert [done] == generate(model, TOKENIZER, request, fast=False)
    computed = done.prompt_tokens - done.cached_tokens
    assert (1, computed) in shapes
    return computed


def test_shared_beginnings_are_computed_once():
    model, cache = tiny_model(TOKENIZER), PrefixCache()
    assert first_pass(model, [*SYSTEM, 1, 2], cache) == 62
    assert first_pass(model, [*SYSTEM, 3, 4, 5], cache) == 3
    assert first_pass(model, [*SYSTEM, 1, 2], cache) == 1
    assert first_pass(model, [*SYSTEM[:20], 9, *SYSTEM[21:]], cache) == 40  # rewritten history
    [reply] = generate(model, TOKENIZER, {"input_ids": SYSTEM}, max_new_tokens=9, prefix_cache=cache)
    assert first_pass(model, [*SYSTEM, *reply.token_ids, 6], cache) == 2
    cache.clear()
    assert first_pass(model, SYSTEM, cache) == 60


def test_the_least_recently_used_tokens_go_first():
    model, cache = tiny_model(TOKENIZER), PrefixCache(max_tokens=100)
    for start in range(0, 90, 30):
        assert first_pass(model, [*SYSTEM, *range(start, start + 30)], cache) == (30 if start else 90)
    assert first_pass(model, [*SYSTEM, *range(30)], cache) == 30
    assert first_pass(model, list(range(200, 400)), cache) == 200
    assert first_pass(model, list(range(200, 400)), cache) == 100
    assert [(lane.live, lane.size <= 200) for lane in cache._held.keeper.tree.pool.lanes.values()] == [(100, True)]


def train(model, **options):
    ids = torch.tensor([SYSTEM])
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.3, **options).step()


def layers_of(model):
    return model.get_base_model().model.layers


def steer(model):
    return layers_of(model)[0].register_forward_hook(lambda module, inputs, out: out + 1)


CHANGES = {
    "a training step": train,
    "a fused training step": lambda model: train(model, fused=True),
    "a write through .data": lambda model: model.get_input_embeddings().weight.data[SYSTEM[3]].neg_() is None,
    "reordered rows": lambda model: (data := model.get_input_embeddings().weight.data).copy_(data.flip(0)) is None,
    "another adapter": lambda model: model.set_adapter("other"),
    "no adapter": lambda model: model.disable_adapter(),
    "a scaled adapter": lambda model: [m.scale_layer(3) for m in model.modules() if hasattr(m, "scale_layer")],
    "a steering hook": steer,
    "a hook on one layer": lambda model: layers_of(model)[0].mlp.up_proj.register_forward_hook(lambda *args: -args[2]),
    "another precision": lambda model: model.double(),
}


@pytest.mark.filterwarnings("ignore:prefix_cache= has no effect on this call. a forward hook")
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_gets_no_stale_answer(change):
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, cache = get_peft_model(tiny_model(TOKENIZER), config).eval(), PrefixCache()
    model.add_adapter("other", config)
    assert [first_pass(model, SYSTEM, cache) for _ in range(2)] == [60, 1]
    changed = CHANGES[change](model)
    with changed if hasattr(changed, "__enter__") else contextlib.nullcontext():
        assert first_pass(model, SYSTEM, cache) == 60


def test_by_default_it_is_sized_by_memory(monkeypatch):
    model, cache = tiny_model(TOKENIZER, max_position_embeddings=9000), PrefixCache()
    prompts = [{"input_ids": [first] * 1500} for first in range(6)]

    def hits():
        return [
            done.cached_tokens for done in generate(model, TOKENIZER, prompts, max_new_tokens=1, prefix_cache=cache)
        ]

    assert [hits(), hits()] == [[0] * 6, [1499] * 6]
    monkeypatch.setattr("hf_ext.engine.memory.keeper.SMALL_BYTES", 0)
    monkeypatch.setattr("hf_ext.engine.memory.keeper.free_bytes", lambda _: 3 * 2000 * 256)  # 256 bytes a token
    hits()
    assert 1500 < sum(hits()) <= 2000


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma3_text"])
def test_a_state_or_a_window_is_kept_where_sequences_end_and_part(name):
    model, cache = tiny(name), PrefixCache()
    assert [first_pass(model, [*SYSTEM, 1, 2], cache) for _ in range(2)] == [62, 1]
    [reply] = generate(model, TOKENIZER, {"input_ids": [*SYSTEM, 1, 2]}, max_new_tokens=9, prefix_cache=cache)
    assert first_pass(model, [*SYSTEM, 1, 2, *reply.token_ids, 6], cache) == 2
    assert [first_pass(model, [*SYSTEM[:30], last, 8], cache) for last in (3, 4)] == [32, 2]


def test_it_keeps_no_model_alive():
    model, cache = tiny_model(TOKENIZER), PrefixCache()
    first_pass(model, SYSTEM, cache)
    layer = weakref.ref(model.model.layers[0].self_attn)
    del model
    gc.collect()
    assert layer() is None


def test_another_model_gets_no_stale_answer():
    cache = PrefixCache()
    for settings in ({}, {"seed": 1}, {"hidden_size": 32}):
        assert first_pass(tiny_model(TOKENIZER, **settings), SYSTEM, cache) == 60


def test_a_cache_filled_in_inference_mode_works_outside_it():
    model, cache = tiny_model(TOKENIZER), PrefixCache()
    with torch.inference_mode():
        first_pass(model, SYSTEM, cache)
    assert first_pass(model, [*SYSTEM, 1], cache) == 1


def test_a_cache_that_cannot_be_used_says_so():
    with pytest.warns(UserWarning, match="prefix_cache= has no effect.*beam search"):
        generate(tiny_model(TOKENIZER), TOKENIZER, "a", max_new_tokens=2, num_beams=2, prefix_cache=PrefixCache())
    with pytest.raises(TypeError, match="must be a PrefixCache"):
        generate(tiny_model(TOKENIZER), TOKENIZER, "a", prefix_cache=True)
    with pytest.raises(ValueError, match="max_tokens"):
        PrefixCache(0)
