"""Every plug-in, alone and together, in every decoding mode: the right result or a clear refusal.

Results are judged from the decoded text with `re`, by the detector, and against plain decoding.
"""

import copy
import functools
import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import DEVICES, load_tokenizer, small_tokenizer, tiny_model
from transformers import AutoModelForCausalLM, GenerationMixin, T5Config, T5ForConditionalGeneration, pipeline
from transformers.generation import utils as generation_utils

import hf_ext
from hf_ext import (
    Grammar,
    GrammarLogitsProcessor,
    GumbelLogitsProcessor,
    GumbelWatermark,
    ReasoningFormat,
    StopStringCriteria,
    ThinkingBudgetLogitsProcessor,
    fast_decode,
)

TOKENIZER = small_tokenizer()
EOS, PAD = TOKENIZER.eos_token_id, TOKENIZER.pad_token_id
MARK = GumbelWatermark(2024, allow_target_only_watermarking=True)
PATTERN = r"([a-z]{4}-){12}=[0-9]{3}"
BUDGET, LIMIT = 6, 90
OPEN = "<|im_start|>assistant\n<think>"
PROMPT = f"abcd-abef-cd-=12 e the work of the e {OPEN}"  # holds stop strings, and n-grams to look up
FORMAT = ReasoningFormat("<think>", "</think>")  # several tokens each
CACHE = "cache" if "cache" in generation_utils.ALL_CACHE_NAMES else "past_key_values"

PLUG_INS = {
    "watermark": {"watermark"},
    "grammar": {"grammar"},
    "stop": {"stop"},
    "budget": {"budget"},
    "grammar+stop+watermark": {"grammar", "stop", "watermark"},
    "all": {"budget", "grammar", "stop", "watermark"},
    "tools": {"budget", "tools", "watermark"},
}
TOOL = {"name": "f", "parameters": {"properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"]}}
CALL = r'<tool_call>\n?\{"name": "f", "arguments": \{"n": [123]\}\}\n?</tool_call>'


class Setup:
    """One combination of plug-ins on one device, and the judge of its output."""

    def __init__(self, parts, device):
        self.parts, self.device = parts, device
        self.model = make_model(device)
        self.stop = "=" if "grammar" in parts else "e"
        reasoning = FORMAT if "budget" in parts else None
        self.processors, self.criteria = [], []
        if "watermark" in parts:  # first in the list, and it must still act last
            self.processors.append(GumbelLogitsProcessor(MARK))
        if "budget" in parts:
            self.processors.append(ThinkingBudgetLogitsProcessor(TOKENIZER, BUDGET, reasoning=reasoning))
        if "grammar" in parts:
            self.processors.append(GrammarLogitsProcessor(TOKENIZER, Grammar.regex(PATTERN), reasoning=reasoning))
        if "tools" in parts:
            options = {"tools": [TOOL], "tool_choice": "f", "tool_format": "hermes", "reasoning": reasoning}
            self.processors.append(GrammarLogitsProcessor(TOKENIZER, **options))
        if "stop" in parts:
            self.criteria.append(StopStringCriteria(TOKENIZER, self.stop, reasoning=reasoning))

    def options(self, **options):
        limit = 110 if "tools" in self.parts else LIMIT if self.parts & {"grammar", "stop"} else 40
        defaults = {"do_sample": True, "temperature": 2.0, "top_k": 0, "max_new_tokens": limit}
        options = defaults | {"logits_processor": self.processors, "stopping_criteria": self.criteria} | options
        return options if options["do_sample"] else options | {"temperature": None, "top_k": None}

    def encode(self, prompts=PROMPT):
        return TOKENIZER(prompts, return_tensors="pt", padding=True).to(self.device)

    def generate(self, prompts=PROMPT, model=None, seed=0, **options):
        inputs = self.encode(prompts)
        if seed is not None:
            torch.manual_seed(seed)
        output = (model or self.model).generate(**inputs, **self.options(**options))
        return output[:, inputs.input_ids.shape[1] :].tolist()

    def answer(self, row):
        text = TOKENIZER.decode(row, skip_special_tokens=True)
        return text.partition("</think>")[2].lstrip("\r\n") if "budget" in self.parts else text

    def trim(self, row):
        """Cut a row after the token that ends it."""
        for size in range(1, len(row) + 1):
            if row[size - 1] == EOS or ("stop" in self.parts and self.stop in self.answer(row[:size])):
                return row[:size]
        return row

    def check(self, rows, overshoot=False):
        assert rows
        for row in rows:
            kept = self.trim(row)
            assert overshoot or set(row[len(kept) :]) <= {PAD}, "went on after its end"
            answer = self.answer(kept)
            if "budget" in self.parts and EOS not in kept[: BUDGET + 1]:
                closed = next(n for n in range(len(kept) + 1) if "</think>" in TOKENIZER.decode(kept[:n]))
                assert closed - len(TOKENIZER.encode("</think>")) - BUDGET in range(4)  # 3 may finish a character
            if "stop" in self.parts:
                assert self.stop in answer or kept[-1] == EOS, "stopped too early"
            if "grammar" in self.parts:
                assert re.fullmatch(PATTERN.removesuffix("[0-9]{3}") if "stop" in self.parts else PATTERN, answer)
                assert "stop" in self.parts or kept[-1] == EOS
            if "tools" in self.parts:
                assert re.fullmatch(CALL, answer) and kept[-1] == EOS
            if self.parts == {"watermark"} or {"watermark", "grammar"} <= self.parts:
                assert MARK.detect(kept).p_value < 1e-3


@functools.cache
def make_model(device, seed=0):
    return tiny_model(TOKENIZER, seed=seed).to(device)


@pytest.fixture(params=[(name, device) for name in PLUG_INS for device in DEVICES], ids="-".join)
def setup(request):
    name, device = request.param
    return Setup(PLUG_INS[name], device)


def refused_if_marked(setup, fix, **options):
    if "watermark" in setup.parts:
        with pytest.raises(ValueError, match=fix):
            setup.generate(**options)
    return "watermark" in setup.parts


def test_sampling(setup):
    setup.check(setup.generate())


def test_greedy(setup):
    if not refused_if_marked(setup, "do_sample=True", do_sample=False):
        setup.check(setup.generate(do_sample=False))


def test_left_padding_copies_and_finished_rows(setup):
    rows = setup.generate([PROMPT, OPEN, f"one two {OPEN}"], num_return_sequences=2)
    setup.check(rows)
    assert len(rows) == 6 and any(rows[i] != rows[i + 1] for i in (0, 2, 4))


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("eos", [[EOS], [EOS, 599]], ids=["one-eos", "two-eos"])
def test_beams(setup, do_sample, eos):
    options = {"num_beams": 3, "num_return_sequences": 2, "do_sample": do_sample, "eos_token_id": eos}
    if not refused_if_marked(setup, "num_beams=1", **options):
        rows = setup.generate([PROMPT, OPEN], **options)
        setup.check([[EOS if token in eos else token for token in row] for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["good-assistant", "poor-assistant", "lookup", "foreign-assistant"])
def test_drafts_change_nothing(setup, mode):
    options = {"prompt_lookup_num_tokens": 4}
    if mode == "foreign-assistant":
        # A copy, because transformers keeps one pruned assistant for each pair of tokenizers.
        other = copy.copy(load_tokenizer("openai-community/gpt2"))
        assistant = tiny_model(other, seed=1).to(setup.device)
        options = {"assistant_model": assistant, "tokenizer": TOKENIZER, "assistant_tokenizer": other}
    elif mode != "lookup":
        options = {"assistant_model": copy.deepcopy(make_model(setup.device, seed=int(mode == "poor-assistant")))}
    if "assistant_model" in options:
        options["assistant_model"].generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    marked = "watermark" in setup.parts
    [drafted] = setup.generate(do_sample=marked, **options)
    setup.check([drafted], overshoot=True)
    if not (marked and mode == "foreign-assistant"):  # whose drafts use the random generator before we can
        assert setup.trim(drafted) == setup.generate(do_sample=marked)[0]
    if not marked:
        setup.check(setup.generate(**options), overshoot=True)


def test_encoder_decoder(setup):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": len(TOKENIZER)}
    config = T5Config(**sizes, eos_token_id=EOS, pad_token_id=PAD, decoder_start_token_id=PAD)
    model = T5ForConditionalGeneration(config).eval().to(setup.device)
    opening = torch.tensor([[PAD, *TOKENIZER.encode(OPEN)]] * 2, device=setup.device)
    start = {"decoder_input_ids": opening} if "budget" in setup.parts else {}
    output = model.generate(**setup.encode([PROMPT, "e"]), **start, **setup.options(suppress_tokens=[PAD]))
    setup.check(output[:, opening.shape[1] if start else 1 :].tolist())


def test_inputs_embeds(setup):
    embeds = setup.model.get_input_embeddings()(setup.encode().input_ids)
    opener = TOKENIZER.encode("<think>") if "budget" in setup.parts else []  # the plug-ins see no prompt

    def open_reasoning(input_ids, scores):
        step = input_ids.shape[1]
        return scores.index_fill(1, scores.new_tensor(opener[step : step + 1], dtype=torch.long), 1e3)

    options = setup.options(logits_processor=[open_reasoning, *setup.processors])
    [row] = setup.model.generate(inputs_embeds=embeds, **options).tolist()
    assert row[: len(opener)] == opener
    setup.check([row[len(opener) :]])


def test_continued_cache(setup):
    first = setup.model.generate(**setup.encode(), **setup.options(max_new_tokens=5), return_dict_in_generate=True)
    ids = torch.cat([first.sequences, setup.encode(OPEN).input_ids], dim=1)
    output = setup.model.generate(ids, attention_mask=torch.ones_like(ids), **{CACHE: first[CACHE]}, **setup.options())
    setup.check(output[:, ids.shape[1] :].tolist())


@pytest.mark.slow
def test_static_cache_and_compiled_forward(setup):
    model = copy.deepcopy(setup.model)
    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = setup.parts == PLUG_INS["all"]  # once is enough: tracing is slow
    assert setup.generate(model=model, cache_implementation="static", compile_config=config) == setup.generate()


def test_deferred_stop(setup, monkeypatch):
    """MPS and compiled CUDA show the plug-ins one more step, and then discard it."""
    expected = setup.generate([PROMPT, OPEN])

    class LateCheck(generation_utils.StopCheck):
        was_done = late = False

        def __call__(self, unfinished, tokens, length):
            self.late, self.was_done = self.was_done, super().__call__(unfinished, tokens, length)
            return self.late

        def finish(self):
            return int(self.late)

    monkeypatch.setattr(generation_utils, "StopCheck", LateCheck)
    assert setup.generate([PROMPT, OPEN]) == expected


def test_pipeline(setup):
    generator = pipeline("text-generation", model=setup.model, tokenizer=TOKENIZER, device=setup.device)
    prompts = [PROMPT, f"two {OPEN}"]
    results = generator(prompts, return_tensors=True, **setup.options())
    for prompt, [result] in zip(prompts, results, strict=True):
        setup.check([result["generated_token_ids"][len(TOKENIZER.encode(prompt)) :]])


def test_custom_generate(setup):
    def loop(model, input_ids, **kwargs):
        return GenerationMixin._sample(model, input_ids, **kwargs)

    loop.__signature__ = inspect.signature(GenerationMixin._sample)
    assert setup.generate([PROMPT, OPEN], custom_generate=loop) == setup.generate([PROMPT, OPEN])


def test_fast_decode(setup):
    options = {"prompts": [PROMPT, OPEN], "do_sample": "watermark" in setup.parts}
    rows = setup.generate(custom_generate=fast_decode, **options)
    setup.check(rows)
    assert rows == setup.generate(**options)


def test_reuse_when_the_prompt_is_the_last_output(setup):
    expected = setup.generate()
    ids = torch.cat([setup.encode().input_ids, torch.tensor([expected[0][:3]], device=setup.device)], dim=1)
    setup.generate(max_new_tokens=3)  # so the next call's first step looks like this one's fourth
    again = setup.model.generate(ids, attention_mask=torch.ones_like(ids), **setup.options())
    setup.check(again[:, ids.shape[1] :].tolist())
    assert setup.generate() == expected


def test_two_threads(setup):
    marked = "watermark" in setup.parts
    batches = [[PROMPT], [OPEN, f"one two {OPEN}"]]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda prompts: setup.generate(prompts, seed=None, do_sample=marked), batches))
    for prompts, rows in zip(batches, results, strict=True):
        if marked:  # the threads race for the seed, so only what holds for every seed is checked
            Setup(setup.parts - {"watermark"}, setup.device).check(rows)
        else:
            assert rows == setup.generate(prompts, do_sample=False)
    if setup.parts == {"watermark"}:
        assert min(MARK.detect(setup.trim(row)).p_value for rows in results for row in rows) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(setup, dtype):
    setup.check(setup.generate([PROMPT, OPEN], model=copy.deepcopy(setup.model).to(dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("loop", [None, fast_decode])
def test_offloaded_model(setup, loop, tmp_path):
    setup.model.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"])
    device_map = dict.fromkeys(places, 0 if setup.device == "cuda" else "cpu") | {"model.layers.1": "disk"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map=device_map, offload_folder=tmp_path)
    assert setup.generate(model=model, custom_generate=loop) == setup.generate(custom_generate=loop)


def test_own_loop(setup):
    ids = setup.encode().input_ids
    start = ids.shape[1]
    for plugin in (*setup.processors, *setup.criteria):
        finder = (getattr(plugin, "_driver", None) or plugin._picker).finder
        if "Stop" not in type(plugin).__name__:
            with pytest.raises(ValueError, match="prompt_length"):
                plugin(ids, torch.zeros(1, len(TOKENIZER), device=setup.device))
        finder.prompt_length = start
    ordered = sorted(setup.processors, key=lambda plugin: isinstance(plugin, GumbelLogitsProcessor))
    with torch.no_grad():
        for _ in range(setup.options()["max_new_tokens"]):
            scores = setup.model(ids).logits[:, -1] / 2
            for processor in ordered:
                scores = processor(ids, scores)
            ids = torch.cat([ids, scores.softmax(1).multinomial(1)], dim=1)
            if ids[0, -1] == EOS or any(criterion(ids, None).all() for criterion in setup.criteria):
                break
    setup.check(ids[:, start:].tolist())


def test_continuous_batching_is_refused():
    model = make_model("cpu")
    marked = transformers.GenerationConfig(do_sample=True, watermarking_config=MARK, eos_token_id=EOS)
    with pytest.raises(ValueError, match="Continuous batching"):
        copy.deepcopy(model).init_continuous_batching(marked)
    for plugin in Setup(PLUG_INS["all"], "cpu").processors:
        with pytest.raises(ValueError, match="Continuous batching"):
            plugin(torch.tensor([1, 2]), torch.zeros(2, len(TOKENIZER)))
        with pytest.raises(ValueError, match=f"would drop the {type(plugin).__name__}"):
            model.generate(torch.tensor([[1, 2]]), logits_processor=[plugin], cache_implementation="paged")
        with pytest.raises(ValueError, match="would drop"):
            model.generate_batch([[1, 2]], logits_processor=[plugin])
    with pytest.raises(ValueError, match="paged"):
        hf_ext.generate(model, TOKENIZER, "Hi", watermark=MARK, cache_implementation="paged")


def test_the_users_lists_are_left_alone(setup):
    processors = transformers.LogitsProcessorList(setup.processors)
    setup.generate(logits_processor=processors, max_new_tokens=2)
    assert processors == setup.processors and not vars(processors)


def test_a_release_that_moves_the_frames_names_gets_a_way_out(monkeypatch):
    def generate(processor):
        return processor(torch.zeros(1, 3, dtype=torch.long), torch.zeros(1, 9))

    monkeypatch.setattr("hf_ext.frame._GENERATE", generate.__code__)
    with pytest.raises(RuntimeError, match="prompt_length="):
        generate(GumbelLogitsProcessor(MARK))
    assert generate(GumbelLogitsProcessor(MARK, prompt_length=3)).isfinite().sum() == 1
