"""One of the two CPU processes of test_trainer_processes.py. It writes what it saw to `rank-N.json`."""

import datetime
import json
import os
import sys
from pathlib import Path

import pydantic
import torch
import transformers
from peft import LoraConfig, get_peft_model
from support import small_tokenizer, tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard, register_fsdp_forward_method
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from trainer_support import PROMPTS, UNEVEN, Spy, add, make_grpo, make_trainer
from transformers import AutoModelForCausalLM, EarlyStoppingCallback

from hf_ext import Grammar, GumbelWatermark, grpo_rollout

RANK = int(os.environ["RANK"])


def weights_of(model):
    return [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]


def evaluate(trainer, **options):
    spy, passes = Spy(), []
    add(trainer, PROMPTS, ["a", "b", "c"], spy, **options)
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    metrics = trainer.evaluate()
    return {
        "metrics": {key: value for key, value in metrics.items() if key.endswith(("_rate", "count"))},
        "ids": [completion.token_ids for completion in getattr(spy, "completions", [])],
        "references": getattr(spy, "references", None),
        "passes": len(passes),
    }


def replicated(folder):
    return evaluate(make_trainer(folder), **UNEVEN)


def one_batch(folder):
    return evaluate(make_trainer(folder), **UNEVEN | {"batch_size": 8})


def sampled(folder):
    return evaluate(make_trainer(folder), batch_size=1, do_sample=True)


def watermarked(folder):
    torch.manual_seed(RANK)
    return evaluate(make_trainer(folder), batch_size=1, watermark=GumbelWatermark(7), max_new_tokens=30)


def local_type(folder):
    class Verdict(pydantic.BaseModel):
        ok: bool

    def typed(completions, references):
        return {"typed": sum(isinstance(completion.parsed, Verdict) for completion in completions)}

    trainer = add(make_trainer(folder), PROMPTS, None, typed, grammar=Verdict, batch_size=1, max_new_tokens=30)
    return trainer.evaluate()["eval_typed"]


def identical(folder, load=lambda: None):
    plain = make_trainer(folder, load())
    plain.train()
    ours = add(make_trainer(folder, load()), **UNEVEN, do_sample=True)
    ours.train()
    return {
        "same": all(map(torch.equal, weights_of(plain.model), weights_of(ours.model))),
        "rates": [entry["eval_valid_rate"] for entry in ours.state.log_history if "eval_loss" in entry],
    }


def early_stopping(folder):
    scores = iter([1, 3, 2] if RANK == 0 else [1, 2, 3])
    settings = {"max_steps": 9, "eval_steps": 1, "metric_for_best_model": "score"}
    trainer = make_trainer(folder, callbacks=[EarlyStoppingCallback(1)], **settings)
    add(trainer, PROMPTS, None, lambda *_: {"score": next(scores)}).train()
    return [trainer.state.global_step, trainer.state.best_metric]


def failures(folder):
    def metric(completions, references):
        raise KeyError("bad metric")

    def processor(input_ids, scores):
        if RANK == 1:
            raise KeyError("bad processor")
        return scores

    errors = []
    for options in ({"compute_metrics": metric}, {"logits_processor": [processor]}):
        try:
            add(make_trainer(folder), batch_size=1, **options).evaluate()
        except (KeyError, RuntimeError) as error:
            errors.append(str(error))
    return errors


def grpo(folder):
    """Each step has one group, of which each process samples half."""
    rollout = grpo_rollout(grammar=Grammar.regex("[0-9]{20}"), watermark=GumbelWatermark(7), max_new_tokens=24)
    trainer = make_grpo(folder, rollout, per_device_train_batch_size=2)
    before = sum(weights_of(trainer.model)[-1].flatten().tolist())
    torch.manual_seed(0)
    trainer.train()
    after = sum(weights_of(trainer.model)[-1].flatten().tolist())
    return {
        "calls": [[call["prompts"], call["ids"]] for call in trainer.reward_funcs[0].calls],
        "sums": [before, after],
    }


# accelerate turns FSDP on only for accelerators, so these shard the model themselves.


def fsdp2(folder, adapt=lambda model: model, as_in_training=False):
    model, mesh = tiny_model(small_tokenizer()), init_device_mesh("cpu", (2,))
    trainer = make_trainer(folder, adapt(model))
    for module in (*model.model.layers, trainer.model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    if as_in_training:
        register_fsdp_forward_method(trainer.model, "generate")
    return evaluate(trainer, **UNEVEN)


def fsdp2_adapter(folder, as_in_training=False):
    return fsdp2(folder, lambda model: get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")), as_in_training)


def fsdp2_adapter_as_in_training(folder):
    return fsdp2_adapter(folder, True)


def grpo_fsdp2(folder):
    """One process has two batches, and the other one."""
    trainer, passes = make_grpo(folder, None, top_k=1), []
    prompts = PROMPTS[:2] if RANK == 0 else PROMPTS[2:] * 2
    rollout = grpo_rollout(batch_size=1, stop="e")
    expected = rollout(prompts, trainer)["completion_ids"]
    mesh = init_device_mesh("cpu", (2,))
    for module in (*trainer.model.model.layers, trainer.model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    return {"same": rollout(prompts, trainer)["completion_ids"] == expected, "passes": len(passes)}


def fsdp1(folder):
    trainer = make_trainer(folder, remove_unused_columns=False)
    policy = ModuleWrapPolicy({type(trainer.model.model.layers[0])})
    trainer.model = FullyShardedDataParallel(trainer.model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    return evaluate(trainer, **UNEVEN)


def loader(folder, **parallelism):
    if RANK == 0:
        tiny_model(small_tokenizer(), attention_dropout=0.3).save_pretrained(folder / "model")
    torch.distributed.barrier()
    return lambda: AutoModelForCausalLM.from_pretrained(
        folder / "model", distributed_config=transformers.distributed.DistributedConfig(**parallelism)
    )


def fsdp2_training(folder):
    return identical(folder, loader(folder, fsdp_size=2))


def tensor_parallel(folder):
    trainer = make_trainer(folder)
    trainer.model = loader(folder, tp_size=2)()  # accelerate refuses to build a CPU trainer around it
    return evaluate(trainer, **UNEVEN)


def main(root, *names):
    torch.distributed.init_process_group(
        "gloo", Path(root, "store").as_uri(), datetime.timedelta(seconds=60), world_size=2, rank=RANK
    )
    results = {}
    try:
        for name in names:
            results[name] = globals()[name](Path(root, name))
    finally:
        Path(root, f"rank-{RANK}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
