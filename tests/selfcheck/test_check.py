"""`hf-ext check` passes on this machine, and fails when something is wrong."""

import pytest
import torch
from architectures import tiny
from cli_support import command, save_model
from support import small_tokenizer

from hf_ext.engine.passes.cascade import Cascade
from hf_ext.selfcheck import kernels, models, report

CPU = torch.device("cpu")


def test_this_machine():
    result = command("check")
    assert result.status == 0, result.out
    assert result.out.count("ok      cpu: ") == 11 and "transformers 5." in result.out


def test_a_model_gets_its_route_and_its_speed(tmp_path):
    result = command("check", "--model", save_model(tmp_path, context=2048))
    assert result.status == 0 and "route: hf_ext's engine" in result.out and "batch 8: " in result.out
    assert "loop, since its attention" in list(report.check_model(tiny("bloom"), small_tokenizer()))[1].text


def test_a_fault_fails(monkeypatch):
    usual = Cascade.attend
    # Only a long pass is wrong, so the model's trial does not notice.
    monkeypatch.setattr(Cascade, "attend", lambda *args: usual(*args) * (1 + (len(args[1]) > 40)))
    for dtype in (torch.float32, torch.bfloat16):
        assert "off by" in models.on_one_device("full attention", CPU, dtype)
    monkeypatch.setattr("hf_ext.kernels.sample", lambda scores, *_: (scores.argmax(1), None))
    assert "tokens differ" in kernels.sampling(CPU)
    monkeypatch.setattr(report, "check_machine", lambda: [report._outcome("one", lambda: 1 / 0)])
    result = command("check")
    assert result.status == 1 and "FAILED  one: ZeroDivisionError" in result.out


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_half_precision_on_a_gpu_uses_flash_attention():
    model = models.tiny_model("sliding windows").to("cuda", torch.bfloat16)
    models.loop_reason(model, models.byte_tokenizer())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        models.generate(model, models.byte_tokenizer(), ["a b", "c"], max_new_tokens=3)
    names = {event.name for event in profile.events()}
    assert "aten::_flash_attention_forward" in names and "aten::scaled_dot_product_attention" not in names
