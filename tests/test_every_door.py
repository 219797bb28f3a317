"""One greedy request gets the same text through every dialect and every other door."""

import asyncio
import json

import anthropic
import huggingface_hub
import numpy as np
import ollama
import pytest
import text_generation
import tritonclient.grpc
import tritonclient.http
from llama_index.core.llms import ChatMessage
from llama_index.llms.vllm import VllmServer
from typer.testing import CliRunner

from tests.support.checkpoints import SMOLLM
from tests.support.servers import DEADLINE_S, serve_in_thread
from tokenmill import AsyncLLM, SamplingParams
from tokenmill.cli.main import app
from tokenmill.core.config import ModelConfig
from tokenmill.llama_index import Tokenmill
from tokenmill.loader.load import load

# An open question, so that sampling, or a prompt that differs, would change the answer.
MESSAGES = [
    {"role": "system", "content": "Be odd."},
    {"role": "user", "content": "Invent a name for a café."},
]
PROMPT = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in MESSAGES)
PROMPT += "<|im_start|>assistant\n"
NUM_TOKENS = 8
GREEDY = {"temperature": 0, "max_tokens": NUM_TOKENS}


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # in TGI's client
def test_the_same_greedy_request_gets_the_same_text(smollm, tmp_path):
    (expected,) = smollm.generate(PROMPT, SamplingParams(**GREEDY))[0].outputs
    assert len(expected.token_ids) == NUM_TOKENS and expected.text.strip()

    texts = {**through_python(smollm), **through_a_batch(tmp_path)}
    with serve_in_thread(
        load(ModelConfig(model=SMOLLM, threads=1)).model, with_grpc=True
    ) as server:
        dialects = through_openai, through_anthropic, through_ollama
        for through in (*dialects, through_generate, through_triton):
            texts.update(through(server))
    assert texts == dict.fromkeys(texts, expected.text)


def through_openai(server):
    client = server.client
    chat = client.chat.completions.create(model=SMOLLM, messages=MESSAGES, **GREEDY)
    yield "chat", chat.choices[0].message.content
    completion = client.completions.create(model=SMOLLM, prompt=PROMPT, **GREEDY)
    yield "completions", completion.choices[0].text
    response = client.responses.create(
        model=SMOLLM, input=MESSAGES, temperature=0, max_output_tokens=NUM_TOKENS
    )
    yield "Responses", response.output_text


def through_anthropic(server):
    system, question = MESSAGES
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model=SMOLLM,
        system=system["content"],
        messages=[question],
        max_tokens=NUM_TOKENS,
        extra_body={"temperature": 0},
    )
    yield "Anthropic", message.content[0].text


def through_ollama(server):
    client, options = ollama.Client(server.url), {"temperature": 0, "num_predict": NUM_TOKENS}
    yield "Ollama's chat", client.chat(SMOLLM, MESSAGES, options=options).message.content
    system, prompt = (message["content"] for message in MESSAGES)
    pieces = client.generate(SMOLLM, prompt, system=system, options=options, stream=True)
    yield "Ollama's generate", "".join(piece.response for piece in pieces)
    yield "Ollama's raw", client.generate(SMOLLM, PROMPT, raw=True, options=options).response


def through_generate(server):
    limit = {"max_new_tokens": NUM_TOKENS}
    reply = text_generation.Client(server.url, timeout=DEADLINE_S).generate(PROMPT, **limit)
    yield "TGI", reply.generated_text
    hub_client = huggingface_hub.InferenceClient(server.url, api_key="none")
    yield "TGI, streamed", "".join(hub_client.text_generation(PROMPT, stream=True, **limit))
    ipex = server.post("/generate", inputs=PROMPT, parameters=limit, req_type="completion")
    yield "IPEX-LLM", ipex.json()[1]
    pieces = VllmServer(api_url=server.url, temperature=0, **limit).stream_complete(PROMPT)
    yield "vLLM's /generate", "".join(piece.delta for piece in pieces)


def through_triton(server):
    for api, address in [
        (tritonclient.http, server.url.removeprefix("http://")),
        (tritonclient.grpc, server.grpc_address),
    ]:
        text = api.InferInput("text_input", [1], "BYTES")
        text.set_data_from_numpy(np.array([PROMPT], object))
        with api.InferenceServerClient(address) as client:
            (output,) = client.infer(SMOLLM, [text], parameters=GREEDY).as_numpy("text_output")
        yield api.__name__, output.decode().removeprefix(PROMPT)


def through_python(llm):
    async def stream():
        async with AsyncLLM(SMOLLM, threads=1) as twin:
            return [piece.text async for piece in twin.stream_chat(MESSAGES, params)]

    params = SamplingParams(**GREEDY)
    texts = {"LLM": llm.chat(MESSAGES, params)[0].outputs[0].text}
    texts["AsyncLLM"] = "".join(asyncio.run(stream()))
    index_llm = Tokenmill(SMOLLM, vllm_kwargs={"threads": 1})
    reply = index_llm.chat([ChatMessage(**message) for message in MESSAGES], **GREEDY)
    index_llm.close()
    return texts | {"LlamaIndex": reply.message.content}


def through_a_batch(folder):
    body = {"model": SMOLLM, "messages": MESSAGES, **GREEDY}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text(json.dumps(line))
    CliRunner().invoke(app, ["batch", str(source), "-o", str(target), "--threads", "1"])
    reply = json.loads(target.read_text())["response"]["body"]
    return {"batch": reply["choices"][0]["message"]["content"]}
