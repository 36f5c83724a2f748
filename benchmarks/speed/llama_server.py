"""llama.cpp's server on the same weights and tokens. It needs `llama-server` and `llama-quantize` on the PATH.

It gets our thread count and its prompt cache, and further flags from LLAMA_FLAGS. It runs one slot, because each
further slot computes the shared prompt again, which is slower. Each side is credited with its own tokens.
"""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import torch
from harness import SMOL2, load_tokenizer, smol2
from ticket_texts import SCHEMA, tickets
from tickets import LIMIT, SEED, ours, speed_row, timed

import hf_ext

FLAGS = "--flash-attn off --cache-type-k f32 --cache-type-v f32"
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


def write_gguf(model, tokenizer, path):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    special = tokenizer.added_tokens_decoder
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(tokenizer))]
    )
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_chat_template(tokenizer.chat_template)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_bos_token_id(tokenizer.bos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, and transformers rotates halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def server(weights, port=None):
    """Yield a function from a chat and the request's other fields to the output's tokens.

    Its cache already has the prompt that the tickets share.
    """
    port = port or free_port()
    flags = f"--port {port} --threads {torch.get_num_threads()} --parallel 1 --ctx-size 1024"
    command = ["llama-server", "--model", weights, *shlex.split(f"{flags} {os.environ.get('LLAMA_FLAGS', FLAGS)}")]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(chat, **fields):
        ids = load_tokenizer(SMOL2).apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        body = {"prompt": ids, "temperature": 0, "cache_prompt": True, "return_tokens": True} | fields
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            return json.load(reply)["tokens"]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):  # it is still loading
                    complete(tickets(1, 0)[0], n_predict=8, json_schema=SCHEMA)
                    break
                time.sleep(0.2)
            yield complete
        finally:
            process.kill()


def theirs(weights, chats):
    """Each row's outputs and seconds. One slot takes tickets in turn, however they are sent."""
    with server(weights) as complete:
        halves = [
            timed(lambda own=own: [complete(chat, json_schema=SCHEMA, n_predict=LIMIT) for chat in own])
            for own in (chats[:16], chats[16:])
        ]
        story = timed(lambda: [complete(STORY, n_predict=128, ignore_eos=True)])
    return (halves[0][0] + halves[1][0], halves[0][1] + halves[1][1]), halves[0], story


def compare(device):
    if device.type != "cpu" or not shutil.which("llama-server"):
        yield "llama.cpp", "measured only on a CPU, with llama-server on the PATH", "", ""
        return
    chats, cache = tickets(32, SEED), hf_ext.PrefixCache()
    ours(device, tickets(1, 0), prefix_cache=cache)
    own = [
        timed(ours, device, chats),
        timed(lambda: [ours(device, [chat], prefix_cache=cache)[0] for chat in chats[:16]]),
        timed(ours, device, [STORY], grammar=None, max_new_tokens=128, min_new_tokens=128),
    ]
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: str(Path(folder, f"{name}.gguf")) for name in ("float32", "Q8_0")}
        write_gguf(smol2(device), load_tokenizer(SMOL2), paths["float32"])
        subprocess.run(["llama-quantize", paths["float32"], paths["Q8_0"], "Q8_0"], check=True, capture_output=True)
        for name, weights in paths.items():
            works, found = (
                ("32 tickets at once", "16 tickets one at a time", "One free-text answer"),
                theirs(weights, chats),
            )
            for work, first, second in zip(works, own, found, strict=True):
                yield speed_row(f"{work}, against llama-server in {name}", first, second)
            same = sum(a == b for a, b in zip(own[2][0][0], found[2][0][0], strict=False))
            yield f"Tokens of the free text that it has too, in {name}", str(same), "128", ""
