"""The server, through the `openai` package's client."""

import contextlib
import gc
import random
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import llama_server
import openai
import psutil
from harness import SMOL2, load_tokenizer, smol2, tiny_model
from ticket_texts import SCHEMA, tickets
from tickets import LIMIT, SEED, timed

import hf_ext
from hf_ext.engine.passes.trial import trial_of

CLIENTS = 16
FORMAT = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": SCHEMA}}
FIELDS = {"model": SMOL2, "max_tokens": LIMIT, "temperature": 0}


def rate(url, key, bodies):
    """Output tokens a second. A first request has warmed the server up, on another system prompt."""
    client = openai.OpenAI(base_url=url, api_key=key, max_retries=0)
    client.chat.completions.create(**bodies[0] | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8})
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies, seconds = timed(lambda: list(pool.map(lambda body: client.chat.completions.create(**body), bodies)))
    return sum(reply.usage.completion_tokens for reply in replies) / seconds


@contextlib.contextmanager
def transformers_serve(device):
    port = llama_server.free_port()
    flags = f"--port {port} --device {device} --dtype {str(smol2(device).dtype).removeprefix('torch.')}"
    command = ["transformers", "serve", SMOL2, "--continuous-batching", *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not any(
                c.laddr.port == port for c in psutil.Process(process.pid).net_connections()
            ):
                time.sleep(0.5)
            yield f"http://localhost:{port}/v1"
        finally:
            process.kill()


def clients(device):
    model, tokenizer = smol2(device), load_tokenizer(SMOL2)
    free = [FIELDS | {"messages": chat} for chat in tickets(2 * CLIENTS, SEED)]
    bodies = [body | {"response_format": FORMAT} for body in free]
    hf_ext.generate(model, tokenizer, bodies[0] | {"max_tokens": 8})
    done, seconds = timed(hf_ext.generate, model, tokenizer, bodies, progress=False)
    with hf_ext.serve(model, tokenizer) as server:
        ours = rate(server.url, server.api_key, bodies)

    def row(peer, theirs):
        return (
            f"32 tickets from 16 clients, against {peer}",
            f"{ours:.1f} tokens/s",
            f"{theirs:.1f} tokens/s",
            f"{ours / theirs:.2f}×",
        )

    yield row("one generate() call", sum(len(each.token_ids) for each in done) / seconds)
    if device.type == "cpu" and shutil.which("llama-server"):
        with tempfile.TemporaryDirectory() as folder:
            llama_server.write_gguf(model, tokenizer, weights := f"{folder}/model.gguf")
            with llama_server.server(weights, port := llama_server.free_port()):
                yield row("llama-server in float32", rate(f"http://127.0.0.1:{port}/v1", "none", bodies))
    with transformers_serve(device) as url:
        yield row("transformers serve, on 16 and with no schema", rate(url, "none", free[:CLIENTS]))


def soak(device):
    """2,000 mixed requests on a tiny model. A twentieth are bad, and as many are abandoned."""
    tokenizer, cache = load_tokenizer(SMOL2), hf_ext.PrefixCache(2000)
    model, sizes = tiny_model(tokenizer, device), []
    tool = {"type": "function", "function": {"name": "note", "parameters": {"type": "object", "properties": {}}}}

    def send(number):
        rng = random.Random(number)
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [number, "none"]}}}
        kind = rng.choice([{}, {"n": 2}, {"response_format": schema}, {"tools": [tool]}, {"logprobs": True}])
        body = {"model": "any", "messages": [{"role": "user", "content": f"{rng.random()} " * rng.randint(1, 5)}]}
        body |= {"max_tokens": 6, "temperature": 1} | kind
        if number % 20 == 0:
            with contextlib.suppress(openai.BadRequestError):
                client.chat.completions.create(**body | {"tool_choice": {"type": "nothing"}})
                raise AssertionError("a bad request was answered")
        elif number % 20 == 1:
            with client.chat.completions.create(**body | {"max_tokens": 2000}, stream=True) as chunks:
                next(chunks)
        else:
            list(client.chat.completions.create(**body, stream=number % 2 == 0))

    with (
        hf_ext.serve(model, tokenizer, tool_format="hermes", prefix_cache=cache) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        client = openai.OpenAI(base_url=server.url, api_key=server.api_key, max_retries=0)
        for first in range(0, 2000, 500):
            list(pool.map(send, range(first, first + 500)))
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
        time.sleep(1)
        [engine] = trial_of(model).engines.values()
        cache.clear()
        live = sum(lane.live for lane in engine.scheduler.tree.pool.lanes.values())
    yield "Memory after each 500 of 2,000 mixed requests", ", ".join(f"{size:,.0f} MB" for size in sizes), "", ""
    yield "Tokens left in the pool once its cache is cleared", str(live), "", ""
