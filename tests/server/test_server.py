"""Real clients against a server on the loopback address. The `openai` package's own types judge every reply."""

import asyncio
import base64
import contextlib
import io
import json
import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import openai
import pydantic
import pytest
import torch
from openai.types import Completion as TextCompletion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import Prefer, chat, small_tokenizer, tiny_model

from hf_ext import GumbelWatermark, generate, serve
from hf_ext.engine.passes.trial import trial_of
from hf_ext.server import app, reading
from tests.prompts.test_processors import BLUE, RED, about, vision  # noqa: F401

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER)
ENDLESS = {"logit_bias": {str(TOKENIZER.eos_token_id): -100}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


class Answer(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    is_warm: bool


@pytest.fixture(scope="module")
def server():
    with serve(MODEL, TOKENIZER, tool_format="hermes") as server:
        yield server


def client_of(server, kind=openai.OpenAI):
    return kind(base_url=server.url, api_key=server.api_key, max_retries=0, _strict_response_validation=True)


def ask(server, **fields):
    return client_of(server).chat.completions.create(**{"model": "any", "messages": chat(), "max_tokens": 9} | fields)


def post(server, body, path="/chat/completions", **options):
    headers = {"authorization": f"Bearer {server.api_key}"}
    return httpx.post(server.url + path, json=body, headers=headers, trust_env=False, timeout=30, **options)


def works_of(model):
    return [work for engine in trial_of(model).engines.values() for work in engine.scheduler.works]


def soon(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_a_chat_is_what_generate_gives_whole_or_streamed(server):
    fields = {
        "messages": chat("the work " * 9),
        "n": 2,
        "seed": 3,
        "temperature": 0.9,
        "max_tokens": 12,
        "stop": ["zz"],
    }
    fields |= {"logprobs": True, "top_logprobs": 2, "presence_penalty": 0.5, "frequency_penalty": 1, **ENDLESS}
    expected, reply = generate(MODEL, TOKENIZER, fields), ask(server, **fields)
    assert isinstance(reply, ChatCompletion) and [c.message.content for c in reply.choices] == [
        e.content for e in expected
    ]
    entries = reply.choices[1].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected[1].logprobs, abs=1e-4)
    assert {len(entry.top_logprobs) for entry in entries} == {2} and reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected[0].prompt_tokens, 24)
    *chunks, last = ask(server, **fields, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks if isinstance(chunk, ChatCompletionChunk)]
    assert ["".join(c.delta.content or "" for c in choices if c.index == n) for n in (0, 1)] == [
        e.content for e in expected
    ]
    assert last.usage.prompt_tokens_details.cached_tokens == expected[0].prompt_tokens - 1


def test_text_completions_and_the_list_of_models(server):
    client, fields = client_of(server), {"prompt": ["a", "the work"], "max_tokens": 5, "logprobs": 1, **ENDLESS}
    [card] = client.models.list()
    reply = client.completions.create(model=client.models.retrieve(card.id).id, **fields)
    expected = [done.content for done in generate(MODEL, TOKENIZER, fields)]
    assert isinstance(reply, TextCompletion) and [choice.text for choice in reply.choices] == expected
    assert len(reply.choices[1].logprobs.tokens) == 5
    lenient = openai.OpenAI(base_url=server.url, api_key=server.api_key)  # its type has no null finish_reason
    chunks = list(lenient.completions.create(model="any", stream=True, **fields))
    assert "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == 1) == expected[1]


def test_parsing_and_streamed_tool_calls_sync_and_async(server):
    fields = {"model": "any", "messages": chat(), "max_tokens": 80}
    calling = fields | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}

    async def main():
        async with client_of(server, openai.AsyncOpenAI) as client:
            async with client.chat.completions.stream(**calling) as events:
                streamed = await events.get_final_completion()
            return await client.chat.completions.parse(**fields, response_format=Answer), streamed

    with client_of(server).chat.completions.stream(**calling) as events:
        own = client_of(server).chat.completions.parse(**fields, response_format=Answer), events.get_final_completion()
    for parsed, streamed in (own, asyncio.run(main()), (own[0], ask(server, **calling))):
        assert isinstance(parsed.choices[0].message.parsed, Answer) and parsed.choices[0].hf_ext["valid"]
        [call] = streamed.choices[0].message.tool_calls
        assert (call.function.name, streamed.choices[0].finish_reason) == ("weather", "tool_calls") and call.id
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")


@pytest.fixture(scope="module")
def agent_server():
    """Its model calls the tool, and then repeats the result if its prompt has one."""
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'

    def script(input_ids, scores):
        prompt, _, written = TOKENIZER.decode(input_ids[0]).rpartition("<|im_start|>assistant\n")
        rest = ("It is 12 C." if "12 C" in prompt else call).removeprefix(written)
        return Prefer(TOKENIZER.encode(rest)[0] if rest else TOKENIZER.eos_token_id)(input_ids, scores)

    with serve(MODEL, TOKENIZER, tool_format="hermes", logits_processor=[script]) as server:
        yield server


def weather(city: str) -> str:
    """Get the weather."""
    return "12 C" if city == "Oslo" else "unknown"


@pytest.mark.slow
def test_pydantic_ai_runs_a_tool_loop(agent_server):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def main():
        async with client_of(agent_server, openai.AsyncOpenAI) as client:
            model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client))
            return await Agent(model, tools=[weather]).run("Oslo?")

    result = asyncio.run(main())
    assert result.output == "It is 12 C." and len(result.all_messages()) == 4


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_langchain_runs_a_tool_loop(agent_server, streaming):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any", base_url=agent_server.url, api_key=agent_server.api_key, streaming=streaming)
    model, messages = model.bind_tools([tool(weather)]), [("user", "Oslo?")]
    reply = model.invoke(messages)
    assert model.invoke([*messages, reply, tool(weather).invoke(reply.tool_calls[0])]).content == "It is 12 C."


def test_reasoning_and_its_effort():
    thinking = [*chat(), {"role": "assistant", "content": "<think>So"}]
    with serve(MODEL, TOKENIZER, reasoning="think", thinking_budget=7) as server:
        for effort, tokens in (("none", 0), ("high", 7), (None, 7)):
            reply = ask(server, messages=thinking, reasoning_effort=effort, max_tokens=30, **ENDLESS)
            [expected] = generate(
                MODEL,
                TOKENIZER,
                {"messages": thinking, "max_tokens": 30, **ENDLESS},
                reasoning="think",
                thinking_budget=tokens,
            )
            message = reply.choices[0].message
            assert (getattr(message, "reasoning", ""), message.content) == (expected.reasoning, expected.content)
        assert reply.usage.completion_tokens_details.reasoning_tokens > 7


def test_images_come_as_data_urls_only(vision, tmp_path):  # noqa: F811
    def part(url):
        return chat([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}])

    RED.save(tmp_path / "red.png")
    with serve(*vision) as server:
        for image in (RED, BLUE):
            image.save(data := io.BytesIO(), "PNG")
            url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
            assert (
                ask(server, messages=part(url)).choices[0].message.content
                == generate(*vision, about(image), max_new_tokens=9)[0].content
            )
        for messages in (
            part(str(tmp_path / "red.png")),
            part(f"{server.url}/models"),
            part(url[:60]),
            part(url[:-40]),
            chat([{"type": "image", "path": str(tmp_path / "red.png")}]),
        ):
            with pytest.raises(openai.BadRequestError):
                ask(server, messages=messages)


def test_the_owners_options_hold():
    mark, before = GumbelWatermark(5), torch.get_rng_state()
    with serve(MODEL, TOKENIZER, watermark=mark, max_new_tokens=60, temperature=2.0, stop="e") as server:
        choices = ask(server, max_tokens=500, stop=["zz"], n=8, **ENDLESS).choices
        assert not any("e" in choice.message.content for choice in choices)
        for field in ({"temperature": 0}, {"top_p": 1e-9}, {"watermark": None}, {"max_new_tokens": 99}, {"top_k": 1}):
            assert post(server, {"messages": chat()} | field).json()["error"]["param"] == next(iter(field))
    with serve(MODEL, TOKENIZER, watermark=mark, max_new_tokens=60, temperature=2.0) as server:
        reply = ask(server, max_tokens=500, **ENDLESS)
        assert reply.usage.completion_tokens == 60 and reply.choices[0].hf_ext["watermarked"] is not None
    with pytest.raises(ValueError, match="no option logit_bias"):
        serve(MODEL, TOKENIZER, logit_bias={"5": 1})
    with serve(MODEL, TOKENIZER, grammar=bool, sequence_bias={(5,): -100.0}) as server:
        assert post(server, {"messages": chat(), "logit_bias": {"5": 0}}).status_code == 400
        assert post(server, {"prompt": [-1]}, "/completions").status_code == 400
        assert ask(server, response_format={"type": "text"}).choices[0].message.content in ("true", "false")
        assert post(server, {"messages": chat(), "response_format": {"type": "json_object"}}).status_code == 400
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 129),
        ("temperature", "hot"),
        ("messages", []),
        ("messages", [{"role": "human", "content": "Hi"}]),
        ("chat_template_kwargs", {"chat_template": "x"}),
        ("modalities", ["audio"]),
        ("reasoning_effort", "low"),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"enum": ["x" * 300_000]}}}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}}),
        ("tools", [{"type": "function"}]),
        ("tool_choice", "required"),
        ("logit_bias", {"99999": 1}),
        ("stop", ["x" * 5000]),
    ],
    ids=range(13),
)
def test_a_field_that_cannot_be_honoured_is_named(server, field, value):
    reply = post(server, {"messages": chat(), field: value})
    assert (
        reply.status_code == 400
        and field in reply.json()["error"]["message"]
        and reply.json()["error"]["param"] == field
    )


def test_it_is_closed_by_default(server, monkeypatch):
    assert (
        server.url.startswith("http://127.0.0.1:") and len(server.api_key) > 40 and server.api_key not in repr(server)
    )
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=server.url, api_key="wrong").models.list()
    assert post(server, {}, "/embeddings").status_code == 404
    assert post(server, None, content=b'{"messages": ' + b"[" * 100_000).status_code == 400
    assert post(server, {"messages": chat("a b " * 3000)}).json()["error"]["code"] == "context_length_exceeded"
    monkeypatch.setattr(app, "_MOST_BODY_BYTES", 100)
    assert [post(server, None, content=data).status_code for data in (b" " * 101, iter([b" " * 60] * 2))] == [413, 413]
    monkeypatch.setattr(app, "_MOST_REQUESTS", 0)
    with pytest.raises(openai.RateLimitError):
        ask(server)
    with pytest.raises(ValueError, match="api_key must be"):
        serve(MODEL, TOKENIZER, api_key="")


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_frees_its_rows(server, streams):
    body = json.dumps({"messages": chat(), "max_tokens": 2000, "stream": streams, **ENDLESS})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {server.api_key}\r\n"
    with MODEL.register_forward_hook(lambda *_: time.sleep(0.02)):
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            assert soon(lambda: works_of(MODEL)) and ask(server).choices  # it reads nothing, and holds up nobody
        assert soon(lambda: not works_of(MODEL) and not server.app._accepted)


def test_a_slow_grammar_holds_up_nobody(server, monkeypatch):
    usual, release = reading.BodyReader.read, threading.Event()
    monkeypatch.setattr(
        reading.BodyReader, "read", lambda self, body: (body.seed and release.wait(20), usual(self, body))[1]
    )
    with ThreadPoolExecutor(20) as pool:
        slow = [pool.submit(post, server, {"messages": chat(), "seed": 1, "max_tokens": 1}) for _ in range(20)]
        assert soon(lambda: server.app._accepted == 20) and ask(server).choices and not any(f.done() for f in slow)
        release.set()
    assert {future.result().status_code for future in slow} == {200}


@pytest.mark.parametrize("streams", [False, True])
def test_a_failure_is_an_error_and_no_log_has_a_prompt_or_the_key(server, streams, caplog):
    def fail(*_):
        if len(passes) > 3:
            raise RuntimeError("SECRET")
        passes.append(1)

    passes = []
    with (
        caplog.at_level(logging.INFO),
        MODEL.register_forward_hook(fail),
        pytest.raises(openai.APIError, match="RuntimeError"),
    ):
        list(ask(server, messages=chat("SECRET"), stream=streams, max_tokens=50, temperature=2, **ENDLESS))
    assert "A request failed" in caplog.text and "SECRET" not in caplog.text and server.api_key not in caplog.text


def test_closing_ends_its_requests_and_its_threads():
    model, before = tiny_model(TOKENIZER), set(threading.enumerate())
    with model.register_forward_hook(lambda *_: time.sleep(0.02)), serve(model, TOKENIZER) as server:
        stream = ask(server, max_tokens=2000, stream=True, **ENDLESS)
        next(stream)
    with contextlib.suppress(Exception):
        stream.close()
    assert not works_of(model) and not [t for t in set(threading.enumerate()) - before if t.name.startswith("hf_ext")]
