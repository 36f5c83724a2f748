"""Images with positions of their own (Qwen) or that attend both ways (Gemma 3). transformers' loop is the oracle."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import chat, small_tokenizer
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from hf_ext import PrefixCache, generate

pytestmark = pytest.mark.filterwarnings("error:This call asks for hf_ext")

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}\n{% endfor %}assistant:"
)


def built(kind, tokenizer, text, **settings):
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    text = SIZES | ends | {"vocab_size": len(tokenizer), "num_key_value_heads": 1} | text
    config = transformers.AutoConfig.for_model(kind, text_config=text, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def qwen(kind):
    marks = {
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
    }
    tokenizer = copy.deepcopy(small_tokenizer("bytes", tuple(marks.values())))
    images = Qwen2VLImageProcessorPil(patch_size=4, merge_size=2, size={"shortest_edge": 64, "longest_edge": 128 * 128})
    template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    # A video processor would need torchvision.
    with mock.patch.object(transformers.Qwen3VLProcessor, "check_argument_for_proper_class"):
        processor = transformers.Qwen3VLProcessor(images, tokenizer, None, chat_template=template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    text, vision = {"rope_parameters": rope}, {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 16}
    if kind == "qwen3_vl":
        vision["deepstack_visual_indexes"] = [0]
    else:
        text |= {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        }
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    return built(kind, tokenizer, text, vision_config=vision, **ids), processor


def gemma(kind):
    tokenizer = copy.deepcopy(small_tokenizer("bytes", ("<boi>", "<eoi>", "<img>")))
    tokenizer._set_model_specific_special_tokens({"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<img>"})
    images = Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, TEMPLATE.replace("IMAGE", "<boi>"), image_seq_length=16)
    text = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {name: size for name, size in SIZES.items() if name != "head_dim"} | {"image_size": 32, "patch_size": 8}
    ids = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    return built(kind, tokenizer, text, vision_config=vision, mm_tokens_per_image=16, **ids), processor


def about(*items):
    """A number stands for an image of noise."""
    pixels = {n: np.random.default_rng(n).integers(0, 255, (32, 16 * n, 3), np.uint8) for n in (1, 2)}
    parts = [{"text": item} if isinstance(item, str) else {"image": Image.fromarray(pixels[item])} for item in items]
    return chat([{"type": next(iter(part))} | part for part in parts])


@pytest.mark.parametrize(("kind", "build"), [("qwen3_vl", qwen), ("qwen3_5", qwen), ("gemma3", gemma)])
def test_images_are_packed_and_shared(kind, build):
    lead, options = "the work of the licensor " * 3, {"max_new_tokens": 6, "logprobs": 0}
    chats = [
        about(lead, 1, "What?"),
        about(lead, 1, "Why so?"),
        about(lead, 2, "What?"),
        about(1, "or", 2),
        about(lead),
    ]
    (model, processor), cache = build(kind), PrefixCache()
    expected = generate(model, processor, chats, fast=False, batch_size=1, **options)
    for _ in range(2):
        found = generate(model, processor, chats, fast=True, prefix_cache=cache, **options)
        for ours, plain in zip(found, expected, strict=True):
            assert ours.token_ids == plain.token_ids and ours.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    assert [done.prompt_tokens - done.cached_tokens for done in found] == [1] * 5
