"""Ollama's API, through its own Python client and LangChain."""

import asyncio
import json
import math

import numpy as np
import ollama
import PIL.Image
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings

from tests.support.reciter import Reciter, reciting
from tests.support.scripted_events import CALLS, CUT_OFF
from tests.support.scripted_text import CHATML, ScriptedModel, byte_tokenizer
from tests.support.servers import serve_in_thread
from tests.support.templates import source_of
from tests.support.vision import save_tiny_vlm
from tokenmill.cli.chat.attachments import attach_images
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import GenerationError
from tokenmill.core.request import Infill
from tokenmill.loader.examine import examine_features
from tokenmill.loader.load import load
from tokenmill.pipeline.input.infill import InfillEncoder
from tokenmill.server.api.ollama.bodies import OllamaChatBody, OllamaGenerateBody

HI = [{"role": "user", "content": "Hi"}]
MODEL = "reciter:latest"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GREEDY = {"temperature": 0, "max_tokens": 3, "logprobs": True}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


def weather(city: str) -> str:
    """Tells the weather.

    Args:
        city: Where.
    """


class Fruit(pydantic.BaseModel):
    name: str


def with_client(running):
    running.ollama = ollama.Client(running.url)
    return running


@pytest.fixture(scope="module")
def plain():
    with reciting(chat_template=CHATML) as running:
        yield with_client(running)


@pytest.fixture(scope="module")
def thinker():
    with reciting(chat_template=source_of("Qwen-Qwen3-0.6B")) as running:
        yield with_client(running)


def test_a_stream_is_the_default_and_adds_up_to_the_whole_reply(plain):
    plain.source.say("Blue, naïvely.")
    whole = plain.ollama.chat(MODEL, HI, logprobs=True, top_logprobs=2)
    assert (whole.model, whole.message.content) == (MODEL, "Blue, naïvely.")
    assert (whole.done, whole.done_reason) == (True, "stop")
    assert whole.prompt_eval_count == len(plain.source.job.prompt_ids)
    assert whole.total_duration > whole.load_duration > 0
    assert whole.total_duration > whole.eval_duration > 0 < whole.prompt_eval_duration
    assert (whole.logprobs[0].token, whole.logprobs[0].logprob) == ("Blue", -4)
    assert len(whole.logprobs[0].top_logprobs) == 2

    response = plain.post("/api/chat", model=MODEL, messages=HI, logprobs=True, tools=None)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.text.endswith("}\n")
    *pieces, last = map(json.loads, response.text.splitlines())
    assert "".join(piece["message"]["content"] for piece in pieces) == whole.message.content
    assert not any(piece["done"] for piece in pieces) and last["message"]["content"] == ""
    assert last["eval_count"] == whole.eval_count == sum(len(p["logprobs"]) for p in pieces)


def test_options_reach_the_sampler(plain):
    plain.source.say("one two three four")
    options = {"temperature": 0.5, "top_k": 7.0, "top_p": 0.8, "min_p": 0.1, "seed": 3}
    options |= {"repeat_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.4}
    options |= {"num_predict": 2, "num_ctx": 16, "num_gpu": 99, "mirostat": 0}
    reply = plain.ollama.chat(MODEL, HI, options=options)
    assert (reply.message.content, reply.done_reason) == ("one two", "length")
    s = plain.source.job.sampling
    assert (s.temperature, s.top_k, s.top_p, s.min_p, s.seed) == (0.5, 7, 0.8, 0.1, 3)
    assert (s.repetition_penalty, s.presence_penalty, s.frequency_penalty) == (1.2, 0.3, 0.4)

    options = {"num_predict": -2, "seed": -1, "repeat_penalty": 2, "repeat_last_n": 0}
    options["stop"] = ["", " three", "<file_sep>"]
    assert plain.ollama.chat(MODEL, HI, options=options).message.content == "one two"
    job = plain.source.job
    assert job.max_tokens + len(job.prompt_ids) == Reciter.max_model_len
    assert job.sampling.repetition_penalty == 1
    assert plain.source.tokenizer.backend.token_to_id("<file_sep>") in job.stop_ids


def test_generate_goes_through_the_template_unless_raw_and_its_context_continues(plain):
    plain.source.say("Héllo 😀")
    first = plain.ollama.generate(MODEL, "Hi", system="Be odd.")
    opening = "<|im_start|>system\nBe odd.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    assert plain.source.prompt == opening + "<|im_start|>assistant\n"
    *_, last = plain.ollama.generate(MODEL, "And?", context=first.context, stream=True)
    plain.ollama.generate(MODEL, "So?", system="Be odd.", context=last.context)
    reply = "<|im_start|>assistant\nHéllo 😀<|im_end|>\n"
    turns = f"{reply}<|im_start|>user\nAnd?<|im_end|>\n{reply}<|im_start|>user\nSo?<|im_end|>\n"
    assert plain.source.prompt == opening + turns + "<|im_start|>assistant\n"

    assert plain.ollama.generate(MODEL, "Once", raw=True).context is None
    assert plain.source.prompt == "Once"
    plain.ollama.generate(MODEL, "Twice", template="{{ .Prompt }}")
    assert plain.source.prompt == "Twice"


def test_a_suffix_fills_in_the_middle_where_show_says_so():
    coder = ScriptedModel(
        tokenizer=byte_tokenizer(("<fim_prefix>", "<fim_suffix>", "<fim_middle>"))
    )
    (request,) = OllamaGenerateBody(model="m", prompt="a", suffix="b").to_requests(coder.model)
    expected = InfillEncoder(coder.tokenizer).encode(Infill("a", "b"))
    assert coder.model.prepare(request).job.prompt_ids == expected
    assert coder.model.features.capabilities == ["completion", "insert"]


def test_a_last_message_of_the_assistant_is_continued(plain):
    plain.source.say(" there")
    plain.ollama.chat(MODEL, [*HI, {"role": "assistant", "content": "Hello"}])
    assert plain.source.prompt.endswith("assistant\nHello")
    plain.ollama.chat(MODEL, [*HI, {"role": "assistant", "content": ""}])
    assert plain.source.prompt.endswith("Hi<|im_end|>\n<|im_start|>assistant\n")


def test_thinking_is_on_by_default_and_is_kept_apart(thinker, plain):
    thinker.source.say("<think>\nHm.\n</think>\n\nYes.")
    message = thinker.ollama.chat(MODEL, HI).message
    assert (message.thinking.strip(), message.content) == ("Hm.", "Yes.")
    pieces = list(thinker.ollama.generate(MODEL, "Hi", think="high", stream=True))
    assert "".join(piece.thinking or "" for piece in pieces) == message.thinking
    thinker.source.say("Yes.")
    assert thinker.ollama.chat(MODEL, HI, think=False).message.thinking is None
    assert thinker.source.prompt.endswith("</think>\n\n")

    plain.source.say("Yes.")
    assert plain.ollama.chat(MODEL, HI, think=False).message.content == "Yes."
    with pytest.raises(ollama.ResponseError, match=f'"{MODEL}" does not support thinking'):
        plain.ollama.chat(MODEL, HI, think=True)


def test_calls_come_whole_and_results_pair_with_them(thinker):
    thinker.source.say(CALL % "Oslo" + "\n" + CALL % "Rome")
    asked = {"messages": HI, "tools": [weather], "think": False}
    whole = thinker.ollama.chat(MODEL, **asked)
    assert "Tells the weather." in thinker.source.prompt and whole.done_reason == "stop"
    calls = whole.message.tool_calls
    assert [call.function.arguments for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    pieces = thinker.ollama.chat(MODEL, **asked, stream=True)
    assert [call for piece in pieces for call in piece.message.tool_calls or ()] == calls

    def pairs(*results):
        calls = [{"function": {"name": name, "arguments": {}}} for name in ("a", "b", "b")]
        turns = [{"role": "assistant", "tool_calls": [*calls[:2], calls[2] | {"id": "x"}]}]
        body = OllamaChatBody(model="m", messages=turns + [{"role": "tool"} | r for r in results])
        asking, *answers = body.to_prompt(thinker.source.model).messages
        ids = [call.id for call in asking.tool_calls]
        return [ids.index(answer.tool_call_id) for answer in answers]

    assert pairs({}, {}, {}) == [0, 1, 2]
    assert pairs({"tool_name": "b"}, {"tool_name": "a"}, {"tool_name": "b"}) == [1, 0, 2]
    assert pairs({"tool_call_id": "x", "tool_name": "b"}, {}, {}) == [2, 0, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_left_out(scripted, stream, monkeypatch):
    server, model = scripted
    monkeypatch.setattr(OllamaChatBody, "_fit_to", lambda self, model, chat: chat)
    for model.script, reason, ids in [(CALLS, "stop", ["a", "b"]), (CUT_OFF, "length", [])]:
        response = server.post("/api/chat", model="scripted", messages=HI, stream=stream)
        lines = list(map(json.loads, response.text.splitlines()))
        calls = [call for line in lines for call in line["message"].get("tool_calls", ())]
        assert (lines[-1]["done_reason"], [call["id"] for call in calls]) == (reason, ids)


def test_format_binds_a_real_model(server):
    client, options = ollama.Client(server.url), {"temperature": 0, "num_predict": 40}
    question = "Name a fruit."
    reply = client.generate(server.model, question, format="json", options={"num_predict": 2})
    assert reply.response.startswith("{")
    model = ChatOllama(model=server.model, base_url=server.url, **options)
    assert model.with_structured_output(Fruit).invoke(question).name


def test_an_object_has_only_the_keys_that_format_lists():
    model = ScriptedModel()

    def allows(schema, value):
        body = OllamaGenerateBody(model="m", prompt="Hi", format=schema)
        prepared = model.model.prepare(*body.to_requests(model.model))
        return model.allows(prepared, json.dumps(value))

    a, b = ({"type": "object", "properties": {key: {"type": "integer"}}} for key in "ab")
    nested = {"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": a}}
    assert allows(nested, [{"a": 1}]) and not allows(nested, [{"a": 1, "b": 2}])
    for schema in (a | {"additionalProperties": True}, {"allOf": [a, b]}, a | {"anyOf": [b]}):
        assert allows(schema, {"a": 1, "b": 2})


def test_embeddings_are_those_of_the_other_apis():
    with serve_in_thread(load(ModelConfig(model=MINILM, threads=1)).model) as server:
        client, texts = ollama.Client(server.url), ["A cat.", "A long road. " * 100]
        assert client.show(MINILM).capabilities == ["embedding"]
        expected = server.client.embeddings.create(model=MINILM, input=texts[0]).data[0].embedding
        reply = client.embed(MINILM, texts)
        assert reply.embeddings[0] == expected and reply.prompt_eval_count == 5 + 256
        assert OllamaEmbeddings(model=MINILM, base_url=server.url).embed_query("A cat.") == expected

        (short,) = client.embed(MINILM, texts[0], dimensions=8).embeddings
        assert short == pytest.approx(expected[:8] / np.linalg.norm(expected[:8]), abs=1e-6)
        old = np.array(client.embeddings(MINILM, texts[0]).embedding)
        assert np.linalg.norm(old) > 2
        assert old / np.linalg.norm(old) == pytest.approx(expected, abs=1e-6)
        assert client.embed(MINILM, []).embeddings == client.embeddings(MINILM).embedding == []
        with pytest.raises(ollama.ResponseError, match="256"):
            client.embed(MINILM, texts, truncate=False)
        with pytest.raises(ollama.ResponseError, match="does not support chat"):
            client.chat(MINILM, HI)


def test_images_are_read_as_in_the_other_apis(tmp_path):
    config = ModelConfig(
        model=str(save_tiny_vlm("idefics3", tmp_path)), served_model_name="m", threads=1
    )
    assert "vision" in examine_features(config).capabilities
    PIL.Image.linear_gradient("L").save(path := tmp_path / "image.png")
    with serve_in_thread(load(config).model) as server:
        content, _ = attach_images(f"{path} What?")
        expected = server.client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": content}], **GREEDY
        ).choices[0]
        client = ollama.Client(server.url)
        asked = {"options": {"temperature": 0, "num_predict": 3}, "logprobs": True}
        for reply in (
            client.chat("m", [{"role": "user", "content": "What?", "images": [path]}], **asked),
            client.generate("m", "What?", images=[path], **asked),
        ):
            assert [t.logprob for t in reply.logprobs] == [
                t.logprob for t in expected.logprobs.content
            ]
        refusal = server.post("/api/generate", model="m", prompt="?", images=[server.url])
        assert "images[0] is not valid base64" in refusal.json()["error"]


def test_langchain_runs_a_tool_loop(thinker):
    model = ChatOllama(
        model="reciter", base_url=thinker.url, reasoning=True, validate_model_on_init=True
    ).bind_tools([weather])
    thinker.source.say("<think>\nHm.\n</think>\n\n" + CALL % "Oslo")
    asking = model.invoke("Weather?")
    (call,) = asking.tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
    assert asking.additional_kwargs["reasoning_content"].strip() == "Hm."
    assert asking.usage_metadata["input_tokens"] == len(thinker.source.job.prompt_ids)

    async def stream(messages):
        return "".join([chunk.content async for chunk in model.astream(messages)])

    thinker.source.say("It rains.")
    turns = [HumanMessage("Weather?"), asking, ToolMessage("rain", tool_call_id=call["id"])]
    assert asyncio.run(stream(turns)) == "It rains."
    assert '"Oslo"' in thinker.source.prompt and "<tool_response>\nrain" in thinker.source.prompt


def test_a_long_chat_is_refused_unless_the_request_asks_to_cut_it(plain):
    plain.source.say("Yes.")
    old = [{"role": "user", "content": "a b " * 1100}, {"role": "assistant", "content": "Ok."}]
    body = {"model": MODEL, "messages": [{"role": "system", "content": "Be odd."}, *old, *HI]}
    refusal = plain.post("/api/chat", **body)
    assert refusal.status_code == 400 and refusal.json()["error"].endswith("set truncate.")
    assert plain.post("/api/chat", **body, truncate=True).status_code == 200
    assert plain.source.prompt.startswith(
        "<|im_start|>system\nBe odd.<|im_end|>\n<|im_start|>user\nHi"
    )


def test_show_says_what_a_model_can_do(plain, thinker, server):
    assert plain.ollama.show(MODEL).capabilities == ["completion"]
    assert thinker.ollama.show("RECITER").capabilities == ["completion", "tools", "thinking"]
    shown = server.post("/api/show", name=server.model).json()
    assert shown["model_info"] == {
        "general.architecture": "llama",
        "general.basename": "SmolLM2-135M-Instruct",
        "general.parameter_count": 134_515_008,
        "llama.context_length": 512,
        "llama.embedding_length": 576,
    }
    (listed,) = ollama.Client(server.url).list().models
    assert (listed.model, listed.size) == (f"{server.model}:latest", 269_060_552)
    assert (listed.details.parameter_size, listed.details.quantization_level) == ("134.5M", "BF16")
    reply = server.client.chat.completions.create(model=listed.model, messages=HI, max_tokens=1)
    assert reply.model == server.model


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(90, 90), (0.5, 0.5), ("90", 90), ("0", 0), ("0s", 0), ("1h30m", 5400), ("1.5s", 1.5)],
        *[("250ms", 0.25), (-1, math.inf), ("-1", math.inf), ("-1s", math.inf), (1e30, math.inf)],
    ],
)
def test_keep_alive_takes_seconds_and_durations(given, seconds):
    assert OllamaChatBody(model="m", keep_alive=given).keep_alive_s == seconds


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("chat", {"model": "other"}, 404, "model 'other' not found"),
        ("show", {"model": "other"}, 404, "model 'other' not found"),
        ("generate", {"model": "other", "keep_alive": 0}, 404, "model 'other' not found"),
        ("pull", {"model": "owner/other"}, 403, "--allow-pull"),
        ("chat", {"model": None}, 400, "model: Field required"),
        ("chat", {"keep_alive": "soon"}, 400, "duration such as 5m"),
        ("chat", {"messages": HI, "format": "xml"}, 400, "format"),
        ("chat", {"messages": HI, "options": {"top_p": 2}}, 400, "top_p must be"),
        ("chat", {"messages": [{"role": "robot"}]}, 400, "messages[0].role"),
        ("chat", {"messages": [HI[0] | {"images": ["AAAA"]}]}, 400, "messages[0].images[0]"),
        ("generate", {"prompt": "a", "template": "{{ .System }}"}, 400, "Go's syntax"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "raw cannot"),
        ("generate", {"prompt": "a", "raw": True, "images": ["AAAA"]}, 400, "images need"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "cannot fill in the middle"),
        ("generate", {"prompt": "a", "context": [1, 4093, -5]}, 400, "not from a reply"),
        ("generate", {"prompt": "a", "context": [1, 0x5B315D]}, 400, "not from a reply"),
        ("create", {}, 400, "only reads"),
    ],
)
def test_an_error_is_a_string_that_names_the_cause(plain, route, body, status, message):
    response = plain.post(f"/api/{route}", **{"model": MODEL} | body)
    assert response.status_code == status and message in response.json()["error"]


def test_the_client_raises_an_error_that_comes_in_mid_stream(plain):
    plain.source.say("Partly", then=GenerationError("It broke."))
    with pytest.raises(ollama.ResponseError, match="It broke"):
        list(plain.ollama.chat(MODEL, HI, stream=True))


def test_clients_that_probe_for_ollama_find_it(plain):
    version = plain.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    host = {"host": "localhost:11434"}
    assert plain.request("GET", "/", host).text == "Ollama is running"
    assert "<html" in plain.request("GET", "/", host | {"accept": "text/html"}).text
    assert plain.request("HEAD", "/").status_code == 200
