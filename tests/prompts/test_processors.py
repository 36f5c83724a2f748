"""Images and audio, through real processors and tiny random models. `model.generate` is the oracle."""

import base64
import copy
import io

import numpy as np
import pytest
import torch
from input_support import TEMPLATES, prompt_ids
from PIL import Image
from support import Prefer, chat, small_tokenizer
from transformers import (
    AutoProcessor,
    DynamicCache,
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Qwen2AudioConfig,
    Qwen2AudioForConditionalGeneration,
    Qwen2AudioProcessor,
    WhisperFeatureExtractor,
)

from hf_ext import Grammar, GumbelWatermark, PrefixCache, classify, generate, stream

LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
RED, BLUE, WIDE = Image.new("RGB", (32, 32), "red"), Image.new("RGB", (32, 32), "blue"), Image.new("RGB", (64, 20))
LOW, HIGH = (np.sin(np.arange(size) * step).astype(np.float32) for size, step in ((4000, 0.05), (6000, 1.5)))
pytestmark = pytest.mark.filterwarnings("error:This call asks for hf_ext")


def text_config(tokenizer):
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    return {"model_type": "llama", "vocab_size": len(tokenizer), "num_key_value_heads": 2, **LAYERS, **ids}


def build(model_class, config):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(config).eval()
        for parameter in model.parameters():  # large weights, so that the output depends on all of the input
            if parameter.dim() > 1:
                torch.nn.init.normal_(parameter, std=0.4)
    return model


@pytest.fixture(scope="module")
def vision():
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", **sizes)
    config = Idefics3Config(
        text_config=text_config(processor.tokenizer),
        vision_config={"image_size": 32, "patch_size": 8, **LAYERS},
        image_token_id=processor.image_token_id,
        pad_token_id=processor.tokenizer.pad_token_id,
    )
    return build(Idefics3ForConditionalGeneration, config), processor


@pytest.fixture(scope="module")
def hearing():
    tokenizer = copy.deepcopy(small_tokenizer("bytes", ("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")))
    tokenizer.padding_side = "right"
    processor = Qwen2AudioProcessor(WhisperFeatureExtractor(feature_size=16, chunk_length=1), tokenizer)
    encoder = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    config = Qwen2AudioConfig(
        text_config=text_config(tokenizer),
        audio_config={"num_mel_bins": 16, "max_source_positions": 50, **encoder},
        audio_token_index=processor.audio_token_id,
    )
    return build(Qwen2AudioForConditionalGeneration, config), processor


def about(*items, text="What is it?"):
    kinds = ["audio" if isinstance(item, np.ndarray) else "image" for item in items]
    parts = [{"type": kind, kind: item} for kind, item in zip(kinds, items, strict=True)]
    return chat([*parts, {"type": "text", "text": text}])


def alone(model, processor, messages, **options):
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    return model.generate(**inputs, max_new_tokens=6, **options)[0, inputs["input_ids"].shape[1] :].tolist()


def tokens(model, processor, prompts, **options):
    return [completion.token_ids for completion in generate(model, processor, prompts, max_new_tokens=6, **options)]


@pytest.mark.parametrize(
    ("kind", "chats"),
    [
        ("vision", [about(RED), about(BLUE), about(), about(WIDE, RED, text="Which of the two is larger?")]),
        ("hearing", [about(LOW), about(HIGH[:4000]), about(), about(HIGH, LOW, text="Which is louder?")]),
    ],
)
def test_a_mixed_batch_gives_what_each_chat_gives_alone(request, kind, chats):
    model, processor = request.getfixturevalue(kind)
    expected = [alone(model, processor, messages) for messages in chats]
    assert expected[0] != expected[1]
    assert tokens(model, processor, chats, fast=True) == tokens(model, processor, chats, fast=False) == expected
    assert tokens(model, processor, chats[2]) == expected[2:3]
    copies = tokens(model, processor, chats, do_sample=True, top_k=1, num_return_sequences=2)
    assert copies == [ids for ids in expected for _ in range(2)]
    assert tokens(model, processor, chats[:2], num_beams=2) == [
        alone(model, processor, messages, num_beams=2) for messages in chats[:2]
    ]


def test_a_placeholder_in_text_is_text(vision, hearing):
    for (model, processor), item, placeholder in ((vision, RED, "<image>"), (hearing, LOW, "<|AUDIO|>")):
        chats = [about(item, text=f"Is {placeholder} a tag?"), about(item), about(text=placeholder)]
        marked, clean, bare = (prompt_ids(model, processor, messages) for messages in chats)
        token = processor.tokenizer.convert_tokens_to_ids(placeholder)
        assert marked.count(token) == clean.count(token) > 0 == bare.count(token)
        assert f"Is {placeholder} a tag?" in processor.decode(marked)
        assert tokens(model, processor, chats) == [tokens(model, processor, messages)[0] for messages in chats]


def test_images_share_a_pass_of_transformers_loop(vision):
    model, processor = vision
    sizes = []
    with model.get_output_embeddings().register_forward_hook(lambda _, __, logits: sizes.append(len(logits))):
        tokens(model, processor, [about(RED), about(WIDE), about(BLUE)], batch_size=2, fast=False)
    assert set(sizes) == {2, 1}
    tokens(model, processor, [about(RED), about(WIDE)], fast=False)
    assert processor.tokenizer.backend_tokenizer.padding is None


def test_every_way_to_give_an_image(vision, tmp_path):
    buffer, path = io.BytesIO(), tmp_path / "red.png"
    RED.save(buffer, "PNG")
    path.write_bytes(buffer.getvalue())
    data = base64.b64encode(buffer.getvalue()).decode()
    parts = [
        {"type": "image", "path": path},
        {"type": "image", "url": str(path), "text": None},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}", "detail": "auto"}},
        {"type": "image", "data": data, "mimeType": "image/png"},
    ]
    chats = [chat([part, {"type": "text", "text": "What is it?"}]) for part in parts]
    assert tokens(*vision, chats) == [alone(*vision, about(RED))] * len(parts)


def test_a_prefix_cache_knows_an_image_by_its_content(vision):
    cache, cached = PrefixCache(), []
    for messages in (about(RED), about(BLUE), about(RED.copy(), text="Say more.")):
        [done] = generate(*vision, messages, max_new_tokens=6, prefix_cache=cache)
        assert done.token_ids == alone(*vision, messages)
        cached.append(done.cached_tokens)
    places = np.flatnonzero(np.array(prompt_ids(*vision, about(RED))) == vision[1].image_token_id)
    assert cached[:2] == [0, places[0]] and cached[2] > places[-1]


def test_controls_and_streams(hearing):
    model, processor = hearing
    mark, tool = GumbelWatermark(3), {"name": "note", "parameters": {"type": "object", "additionalProperties": False}}
    thinking = [*about(LOW), {"role": "assistant", "content": "<think>So"}]
    requests = [
        {"messages": about(LOW), "grammar": {"type": "array", "items": {"type": "string"}}, "close_at_limit": True},
        {"messages": about(HIGH), "watermark": mark, "temperature": 3.0},
        {"messages": about(LOW), "grammar": Grammar.regex("[a-z]{3}é!+"), "stop": "é"},
        {"messages": thinking, "reasoning": "think", "thinking_budget": 3, "grammar": bool},
        {"messages": about(LOW), "tools": [tool], "tool_choice": "note", "tool_format": "hermes"},
    ]
    options = {"max_new_tokens": 60, "seed": 0}
    closed, marked, stopped, thought, called = completions = generate(model, processor, requests, **options)
    deltas = list(stream(model, processor, requests, **options))
    assert closed.valid and thought.valid and thought.reasoning
    assert mark.detect(marked.token_ids, processor).p_value < 1e-6
    assert (len(stopped.content), stopped.stop_string, called.tool_calls[0].name) == (3, "é", "note")
    for index, completion in enumerate(completions):
        assert "".join(delta.content for delta in deltas if delta.index == index) == completion.content


def test_the_processors_template_decides_the_reasoning_format(hearing):
    model, processor = hearing[0], copy.copy(hearing[1])
    processor.chat_template, own = TEMPLATES["qwen3_thinking_2507"], processor.tokenizer.chat_template
    favourite = Prefer(processor.tokenizer.convert_tokens_to_ids("a"))
    assert generate(model, processor, chat(), max_new_tokens=3, logits_processor=[favourite])[0].reasoning == "aaa"
    assert processor.tokenizer.chat_template == own


def test_what_would_be_lost_is_refused(vision, hearing):
    shown_only_text = copy.copy(vision[1])
    shown_only_text.chat_template = TEMPLATES["llava_next"]
    system = [{"role": "system", "content": about(RED)[0]["content"][::-1]}, *chat()]
    cases = [
        (vision[0], vision[1].tokenizer, about(RED), {}, "Pass the processor"),
        (vision[0], shown_only_text, system, {}, r"leaves out the image of message 0 \(system\)"),
        (*vision, about(LOW), {}, "takes no audio"),
        (*hearing, about(RED), {}, "takes no image"),
        (*vision, [chat(), about("missing.png")], {}, "rejects prompt 1: .*missing.png"),
        (*vision, about(RED), {"past_key_values": DynamicCache()}, "cache of yours"),
        (*hearing, about(LOW, HIGH), {"num_beams": 2}, "reorders"),
    ]
    for model, processor, prompts, options, message in cases:
        with pytest.raises(ValueError, match=message):
            tokens(model, processor, prompts, **options)


def test_a_missing_decoder_names_the_extra(hearing, monkeypatch):
    def load_audio(*args, **kwargs):
        raise ImportError("load_audio requires the soundfile library")

    monkeypatch.setattr("transformers.processing_utils.load_audio", load_audio)
    with pytest.raises(ImportError, match="pip install pillow soundfile"):
        prompt_ids(*hearing, chat([{"type": "audio", "path": "a.wav"}]))


def test_classify_sees_the_image(vision):
    model, processor = vision
    labels, end = ["red", "light blue", "light green"], processor.tokenizer.eos_token_id
    chats = [[{"role": "user", "content": [{"type": "image", "image": image}]}] for image in (RED, BLUE)]
    for messages, result in zip(chats, classify(model, processor, chats, labels), strict=True):
        totals = []
        for label in labels:
            inputs = processor.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            )
            target = [*processor.tokenizer.encode(f" {label}"), end]
            ids = torch.cat([inputs.input_ids, torch.tensor([target])], 1)
            logits = model(input_ids=ids, pixel_values=inputs.pixel_values).logits[0, -len(target) - 1 : -1]
            totals.append(logits.log_softmax(1)[range(len(target)), target].sum().item())
        found = torch.tensor([*result.probabilities.values()], dtype=torch.double).log()
        assert found.tolist() == pytest.approx(torch.tensor(totals).log_softmax(0).tolist(), abs=1e-3)


def test_an_image_that_fits_only_alone_runs(vision, monkeypatch):
    monkeypatch.setattr("hf_ext.engine.memory.pool.Pool._fits", lambda _, sizes: not sizes)
    monkeypatch.setattr("hf_ext.engine.memory.pool._LEAST_SIZE", 1)
    assert tokens(*vision, about(RED), fast=True) == [alone(*vision, about(RED))]
