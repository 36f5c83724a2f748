"""Single steps at a vocabulary of 128,256, each beside its peer on the same input."""

import json
import statistics

import torch
import transformers as hf
from harness import MARK, SMOL3, Timed, interleaved, load_tokenizer, time_row, tiny_model, xgrammar_factory
from tasks import TASKS
from torch.profiler import profile

from hf_ext import GrammarLogitsProcessor, GumbelLogitsProcessor, StopStringCriteria, kernels

SIZE, PROMPT, OUTPUT = 128_256, 50, 200


def inputs(rows, device):
    torch.manual_seed(0)
    return torch.randint(SIZE, (rows, PROMPT + OUTPUT), device=device), torch.randn(rows, SIZE, device=device) * 3


def sampler(device):
    warpers = hf.LogitsProcessorList(
        [hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(50), hf.TopPLogitsWarper(0.9)]
    )
    rule, truncation = MARK._scheme.noise_rule(0, PROMPT), kernels.Truncation(0.7, 50, 0.9)

    def fused(ids, scores):
        labels = torch.arange(len(ids), device=device)
        streams = kernels.noise_streams(ids, torch.full_like(labels, ids.shape[1]), labels, rule)
        return kernels.sample(scores, None, truncation, streams)

    def theirs(ids, scores):
        return warpers(ids, scores).softmax(1).multinomial(1)

    for rows in (1, 32):
        yield time_row(f"Logits to token, batch {rows}", *interleaved([fused, theirs], 15, *inputs(rows, device)))


def watermark(device):
    peers = [
        GumbelLogitsProcessor(MARK, prompt_length=PROMPT),
        hf.WatermarkingConfig().construct_processor(SIZE, device),
    ]
    for rows in (1, 32):
        ids, scores = inputs(rows, device)
        scores = hf.TopKLogitsWarper(50)(ids, scores)
        yield time_row(f"One watermark step, batch {rows}", *interleaved(peers, 40, ids, scores))
    copies = []
    for peer in peers:
        with profile(profile_memory=True) as trace:
            peer(ids, scores)
        sizes = [max(event.self_cpu_memory_usage, event.self_device_memory_usage, 0) for event in trace.events()]
        copies.append(f"{sum(sizes) / scores.nbytes:.1f} × the scores")
    yield "Tensors allocated by that step", *copies, ""


def grammar(device):
    """Both processors run inside one `generate()` call and see the same tokens."""
    tokenizer = load_tokenizer(SMOL3)
    model, schema = tiny_model(tokenizer, device), TASKS["five fields"][1]
    values = "Ana Maria Lima", "Vila Nova de Gaia", 32, "shipped", False
    script = [
        *tokenizer.encode(json.dumps(dict(zip(schema["properties"], values, strict=True)))),
        tokenizer.eos_token_id,
    ]
    processor, new_peer = GrammarLogitsProcessor(tokenizer, schema), xgrammar_factory(tokenizer, schema)
    for rows in (1, 32):
        means = []
        for _ in range(12 if rows == 1 else 6):
            ours, theirs = Timed(processor), Timed(new_peer())

            def both(ids, scores, ours=ours, theirs=theirs):
                scores[:, script[ids.shape[1] - 1]] += 100
                for side in (ours, theirs) if ids.shape[1] % 2 else (theirs, ours):
                    side(ids, scores.clone())  # XGrammar works in place
                return scores

            prompt = torch.ones(rows, 1, dtype=torch.long, device=device)
            output = model.generate(prompt, logits_processor=[both], max_new_tokens=99)
            assert output[0, 1:].tolist() == script
            means.append([statistics.mean(side.seconds) for side in (ours, theirs)])
        yield time_row(f"One grammar step, batch {rows}", *map(statistics.median, zip(*means[1:], strict=True)))


def stops(device):
    tokenizer = load_tokenizer(SMOL3)
    kinds = StopStringCriteria, hf.StopStringCriteria
    numbers = iter(range(99))
    builders = [lambda *_, kind=kind: kind(tokenizer, ["\n\n", "User: ", f"<end {next(numbers)}>"]) for kind in kinds]
    yield time_row("Building stop strings", *interleaved(builders, 3, None, None))
    criteria = [build() for build in builders]
    for rows in (1, 32):
        timed = [Timed(criterion) for criterion in criteria]
        prompt = inputs(rows, device)[0][:, :PROMPT]
        tiny_model(tokenizer, device).generate(prompt, stopping_criteria=timed, max_new_tokens=100)
        yield time_row(f"One stop step, batch {rows}", *(statistics.median(side.seconds) for side in timed))
