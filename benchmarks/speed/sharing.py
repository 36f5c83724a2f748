"""What the engine shares: passes among threads, a prompt among samples, and memory among prompts."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch
from footprint import forget_peak, in_new_process, peak_bytes
from harness import SMOL2, load_tokenizer, smol2
from ticket_texts import tickets
from tickets import SEED, ours, passes_of, timed
from transformers import AutoConfig, AutoModelForCausalLM

import hf_ext


def threads(device):
    chats = tickets(8, SEED)
    ours(device, tickets(1, 0), max_new_tokens=8)
    with passes_of(smol2(device)) as one_call:
        expected, one_call_seconds = timed(ours, device, chats)
    with passes_of(smol2(device)) as threaded, ThreadPoolExecutor(8) as pool:
        found, seconds = timed(lambda: list(pool.map(lambda chat: ours(device, [chat])[0], chats)))
    assert found == expected or smol2(device).dtype != torch.float32
    work = "8 threads with a ticket each, and one call with 8"
    yield f"Passes: {work}", str(len(threaded)), str(len(one_call)), f"{len(threaded) / len(one_call):.2f}× as many"
    yield f"Time: {work}", f"{seconds:.1f} s", f"{one_call_seconds:.1f} s", f"{seconds / one_call_seconds:.2f}× as long"


def hybrid_samples(device):
    """A count of tokens, so a tiny random model serves."""
    tokenizer, size = load_tokenizer(SMOL2), 16
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "vocab_size": len(tokenizer)}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **sizes)).to(device).eval()
    options = {"do_sample": True, "num_return_sequences": 8, "max_new_tokens": size, "min_new_tokens": size}
    with passes_of(model) as fed:
        [first, *_] = hf_ext.generate(model, tokenizer, tickets(1, SEED), **options)
    fewest = first.prompt_tokens + 8 * (size - 1)
    yield (
        "Tokens fed for 8 samples on a hybrid model, and the fewest",
        str(sum(fed)),
        str(fewest),
        f"{sum(fed) / fewest:.2f}×",
    )


def _growth(device, short):
    rng = random.Random(SEED)
    requests = [{"input_ids": rng.choices(range(100, 40_000), k=size)} for size in [1900] + [20] * short]
    ours(device, [{"input_ids": [100]}], grammar=None, max_new_tokens=2)
    forget_peak(device)
    before = peak_bytes(device)
    ours(device, requests, grammar=None, max_new_tokens=16, min_new_tokens=16)
    return peak_bytes(device) - before


def one_long_prompt(device):
    among, alone = (in_new_process(_growth, device, short) for short in (15, 0))
    work = "Memory added by a prompt of 1,900 tokens among 15 of 20, and alone"
    yield work, f"{among / 1e6:,.0f} MB", f"{alone / 1e6:,.0f} MB", f"{among / alone:.2f}× as much"
