"""`hf-ext keygen`, `hf-ext generate` with one prompt, and what all commands share."""

import io
import json
import os
import re
import shutil
import stat
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from cli_support import CONTEXT, KEY, assert_refused, command, save_model
from support import Script, chat, small_tokenizer
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import hf_ext
from hf_ext.cli import main
from hf_ext.jobs import loading
from hf_ext.wording import for_command

PYTHON_ARGUMENT = r"\w=|max_new_tokens|top_[kp]|context_width|ReasoningFormat|Grammar\.|Prompt 0"
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("key").write_text(f"{KEY}\n")
    Path("schema.json").write_text(json.dumps(SCHEMA))


@pytest.fixture
def ask(folder):
    return lambda *arguments: command("generate", "--model", folder, *arguments)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def script(monkeypatch, text, on_step=lambda: None):
    """Make the next loaded model write `text`."""
    load = loading.load_model

    def load_scripted(*arguments):
        model, processor, lengths = load(*arguments), Script(small_tokenizer(), text), []

        def note(module, args, kwargs):
            on_step()
            lengths[:] = kwargs["position_ids"][0, kwargs["logits_to_keep"]].tolist()

        def bend(module, inputs, logits):
            return torch.stack([processor(torch.empty(1, n), logits[:, i]) for i, n in enumerate(lengths)], dim=1)

        model.register_forward_pre_hook(note, with_kwargs=True)
        model.lm_head.register_forward_hook(bend)
        return model

    monkeypatch.setattr(loading, "load_model", load_scripted)


def test_keygen_writes_a_private_random_key():
    before = os.umask(0)
    try:
        runs = [command("keygen", name) for name in "ab"]
    finally:
        os.umask(before)
    assert [ran.status for ran in runs] == [0, 0]
    assert stat.S_IMODE(os.stat("a").st_mode) == 0o600
    key = int(Path("a").read_text())
    assert key != int(Path("b").read_text()) and str(key) not in runs[0].out + runs[0].err
    assert hf_ext.GumbelWatermark(key_file="a") == hf_ext.GumbelWatermark(key)


def test_keygen_never_overwrites_or_follows_a_link():
    Path("link").symlink_to("elsewhere")
    for name in ("key", "link"):
        assert_refused(command("keygen", name), "never overwritten")
    assert Path("key").read_text() == f"{KEY}\n" and not Path("elsewhere").exists()
    assert_refused(command("keygen", "missing/key"), "missing/key")


@pytest.mark.parametrize(
    ("flags", "prompt", "settings"),
    [
        ([], chat(), {}),
        (["--raw"], "Hi", {}),
        (["--system", "Be kind"], [{"role": "system", "content": "Be kind"}, *chat()], {}),
        (["--stop", "e", "--stop", "t"], chat(), {"stop": ["e", "t"]}),
        (["--regex", "[a-z]{5}"], chat(), {"grammar": hf_ext.Grammar.regex("[a-z]{5}")}),
        (["--choice", "yes", "--choice", "no"], chat(), {"grammar": hf_ext.Grammar.choice(["yes", "no"])}),
        (["--schema", "schema.json"], chat(), {"grammar": SCHEMA}),
        (["--temperature", 0], chat(), {"do_sample": False}),
        (["--temperature", 2, "--top-k", 5], chat(), {"do_sample": True, "temperature": 2.0, "top_k": 5}),
        (["--top-p", 0.5], chat(), {"do_sample": True, "top_p": 0.5}),
        (
            ["--key-file", "key", "--algorithm", "dual_key_gumbel", "--alpha", 0.5, "--context-width", 2],
            chat(),
            {"watermark": hf_ext.GumbelWatermark(KEY, "dual_key_gumbel", alpha=0.5, context_width=2)},
        ),
    ],
)
def test_it_prints_what_the_library_returns(ask, folder, flags, prompt, settings):
    ran = ask("Hi", "--seed", 5, "--max-new-tokens", 20, *flags)
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(5)
    (expected,) = hf_ext.generate(model, small_tokenizer(), prompt, max_new_tokens=20, **settings)
    assert (ran.status, ran.out) == (0, expected.content + "\n")
    assert ("length limit" in ran.err) == (expected.finish_reason == "length")


def test_detect_finds_what_generate_marked(ask, folder):
    symbols = "[!#$%&*+<=>?@^|~]{100}"  # a token each, so the text gives the same tokens back
    ran = ask("Hi", "--key-file", "key", "--regex", symbols, "--temperature", 2, "--seed", 0)
    Path("text").write_text(ran.out)
    found = command("detect", "text", "--json", "--key-file", "key", "--tokenizer", folder)
    assert json.loads(found.out)["p_value"] < 1e-9
    assert str(KEY) not in ran.err + found.out + found.err


def test_an_answer_cut_short_exits_with_3(ask):
    ran = ask("Hi", "--schema", "schema.json", "--max-new-tokens", 2)
    assert ran.status == 3 and ran.err.startswith("error: The output reached its length limit")


def test_close_at_limit_ends_valid(ask):
    schema = {"type": "array", "items": {"type": "string", "minLength": 3}, "minItems": 2}
    Path("long.json").write_text(json.dumps(schema))
    flags = "Hi", "--schema", "long.json", "--max-new-tokens", 20
    assert ask(*flags).status == 3
    ran = ask(*flags, "--close-at-limit")
    assert ran.status == 0
    jsonschema.validate(json.loads(ran.out), schema)


def test_no_strict_checks_afterwards_what_it_cannot_enforce(ask):
    schema = {"type": "array", "items": {"type": "integer"}, "not": {"uniqueItems": True}}
    Path("unique.json").write_text(json.dumps(schema))
    assert_refused(ask("Hi", "--schema", "unique.json"), "--no-strict")
    with pytest.warns(UserWarning, match="#/not/uniqueItems"):
        ran = ask("Hi", "--schema", "unique.json", "--no-strict", "--max-new-tokens", 9)
    assert ran.out.startswith("[")


def test_reasoning_is_set_apart(ask, monkeypatch):
    script(monkeypatch, "<think>Let me see.</think>\n\nFour, 終")
    ran = ask("Hi", "--reasoning", "think")
    assert ran == (0, "Four, 終\n", "[reasoning]\nLet me see.\n[end of reasoning]\n")


def test_reasoning_none_leaves_the_markers_in(ask, monkeypatch):
    script(monkeypatch, "<think>Hm</think>Four")
    assert ask("Hi", "--reasoning", "none") == (0, "<think>Hm</think>Four\n", "")


def test_a_thinking_budget_ends_the_reasoning(ask, monkeypatch):
    script(monkeypatch, "<think>" + " the" * 40)
    ran = ask("Hi", "--reasoning", "think", "--thinking-budget", 5)
    assert 0 < ran.err.count("the") <= 5 and "[end of reasoning]" in ran.err


def test_the_answer_is_printed_while_the_model_runs(ask, monkeypatch):
    seen = []
    script(monkeypatch, " the of to and or", lambda: seen.append(sys.stdout.getvalue()))
    ask("Hi")
    trial, steps = seen[:-6], seen[-6:]  # the engine first tries the script's hooks
    assert steps == ["", " the", " the of", " the of to", " the of to and", " the of to and or"] and not any(trial)


@pytest.mark.parametrize(("terminal", "shown"), [(True, "a\\x1b[2Jb\n"), (False, "a\x1b[2Jb\n")])
def test_control_characters_reach_a_pipe_but_not_a_terminal(folder, monkeypatch, terminal, shown):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    script(monkeypatch, "a\x1b[2Jb")
    monkeypatch.setattr(sys, "argv", ["hf-ext", "generate", "Hi", "--model", str(folder)])
    monkeypatch.setattr(sys, "stdout", Stream())
    monkeypatch.setattr("warnings.formatwarning", None)  # so that it is put back
    with pytest.raises(SystemExit):
        main()
    assert sys.stdout.getvalue() == shown


def test_a_model_that_asks_for_beams_still_streams(ask, folder):
    shutil.copytree(folder, "beams")
    edit_json("beams/generation_config.json", num_beams=3, num_return_sequences=2)
    assert command("generate", "Hi", "--model", "beams", "--max-new-tokens", 6) == ask("Hi", "--max-new-tokens", 6)


def test_pickled_weights_are_refused(folder):
    shutil.copytree(folder, "pickled")
    torch.save(AutoModelForCausalLM.from_pretrained(folder).state_dict(), "pickled/pytorch_model.bin")
    Path("pickled/model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained("pickled")  # transformers itself would take them
    assert_refused(command("generate", "Hi", "--model", "pickled"), "safetensors")


@pytest.mark.parametrize("model_type", ["llama", "homemade"])
def test_a_repositorys_code_never_runs(folder, tmp_path, monkeypatch, model_type):
    shutil.copytree(folder, "custom")
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
    Path("custom/own.py").write_text(code)
    Path("custom/custom_generate").mkdir()
    Path("custom/custom_generate/generate.py").write_text(code)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json("custom/config.json", model_type=model_type, auto_map=classes)
    edit_json("custom/tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokenizer"]})
    monkeypatch.setattr("builtins.input", lambda question: "y")
    ran = command("generate", "Hi", "--model", "custom", "--max-new-tokens", 2)
    assert not Path("ran").exists()
    if model_type == "llama":
        assert ran.status == 0
    else:
        assert_refused(ran, "custom code")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either a prompt or --input"),
        (["Hi", "--input", "in.jsonl"], "either a prompt or --input"),
        (["--input", "in.jsonl"], "needs --output"),
        (["Hi", "--output", "out.jsonl"], "need --input"),
        (["Hi", "--batch-size", 2], "need --input"),
        (["Hi", "--raw", "--system", "x"], "--raw turns off"),
        (["Hi", "--regex", "a", "--choice", "b"], "only one of"),
        (["Hi", "--regex", "("], "regex"),
        (["Hi", "--schema", "nowhere.json"], "nowhere.json"),
        (["Hi", "--schema", "key"], "must hold a JSON schema"),
        (["Hi", "--schema", __file__], "is not JSON"),
        (["Hi", "--no-strict"], "needs --schema"),
        (["Hi", "--close-at-limit"], "needs --schema, --regex or --choice"),
        (["Hi", "--stop", ""], "empty"),
        (["Hi", "--key-file", "nowhere"], "hf-ext keygen"),
        (["Hi", "--key-file", KEY], "not the key"),
        (["Hi", "--key-file", "schema.json"], "must hold only"),
        (["Hi", "--algorithm", "gumbel"], "needs --key-file"),
        (["Hi", "--key-file", "key", "--alpha", 0.3], "only to --algorithm dual_key_gumbel"),
        (["Hi", "--key-file", "key", "--temperature", 0], "greedy"),
        (["Hi", "--temperature", "inf"], "--temperature"),
        (["Hi", "--reasoning", "deep"], "deep"),
        (["Hi", "--thinking-budget", 3], "reasoning format"),
        (["Hi " * CONTEXT], "no room"),
        (["", "--raw"], "empty"),
        (["Hi", "--model", "."], "Cannot load"),
        (["Hi", "--template", "{a}"], "need --input"),
        (["Hi", "--show-schema"], "--show-schema needs --schema"),
        (["Hi", "--logprobs", 10**6], "--logprobs 1000000 is more"),
        (["--input", "a", "--output", "b", "--quote-column", "c", "--schema", "schema.json"], "x-quote"),
        (["Hi", "--variety"], "needs --key-file"),
        (["--input", "a", "--output", "b", "--key-column", "c"], "needs --key-file"),
        (["Hi", "--image", "key"], "vision --model"),
        (["Hi", "--key-file", "key", "--top-k", 1], "--top-k"),
        (["Hi", "--key-file", "key", "--context-width", 0], "--context-width must"),
        (["Hi", "--key-file", "key", "--algorithm", "x"], "--algorithm must"),
        (["Hi", "--key-file", "key", "--algorithm", "dual_key_gumbel", "--alpha", 2], "--alpha must"),
    ],
)
def test_a_mistake_gets_one_line(ask, arguments, words):
    ran = ask(*arguments)
    assert_refused(ran, words)
    assert str(KEY) not in ran.err and not re.search(PYTHON_ARGUMENT, ran.err)


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (["--regex", "a{99}", "--close-at-limit"], "--max-new-tokens"),
        (["--raw", "--reasoning", "think", "--thinking-budget", 1, "--key-file", "key", "--context-width", 17], "--c"),
    ],
)
def test_warnings_name_flags(ask, arguments, flag):
    with pytest.warns(UserWarning) as caught:
        ask("Hi", "--max-new-tokens", 2, *arguments)
    shown = "\n".join(for_command(warning.message) for warning in caught)
    assert flag in shown and not re.search(PYTHON_ARGUMENT, shown)


def test_a_message_quotes_the_users_text_as_it_is(ask):
    text = 'Raise max_new_tokens, reasoning="think"'
    assert_refused(ask("Hi", "--reasoning", text), f"{text!r}. --reasoning takes auto, none or one of")


@pytest.mark.parametrize("arguments", [["generat"], ["keygen"], ["generate", "--top-p", 2], ["generate", "--\x1b[2J"]])
def test_bad_usage_gets_one_line_and_status_2(arguments):
    ran = command(*arguments)
    assert_refused(ran, "--help", status=2)
    assert "\x1b" not in ran.err


def test_a_damaged_model_or_a_missing_template_gets_one_line(folder):
    shutil.copytree(folder, "broken")
    os.truncate("broken/model.safetensors", 100)
    assert_refused(command("generate", "Hi", "--model", "broken"), "Cannot load the model")
    Path("broken/chat_template.jinja").unlink()
    assert_refused(command("generate", "Hi", "--model", "broken"), "--raw")


def test_running_out_of_memory_gets_one_line(ask, monkeypatch):
    monkeypatch.setattr(LlamaForCausalLM, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert_refused(ask("Hi"), "Out of memory")


def test_one_prompt_is_not_repeated_by_several_processes(ask, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_refused(ask("Hi"), "--input")
