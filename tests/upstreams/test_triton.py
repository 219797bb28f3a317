"""Fronting a real Triton server."""

import json
import re

import numpy as np
import openai
import pytest
import tokenizers
import tritonclient.grpc

from tests.support.real_triton import free_port
from tests.support.servers import serve
from tokenmill import LLM, SamplingParams
from tokenmill.core.errors import InvalidRequestError, LoadError, UpstreamError
from tokenmill.upstreams import Call, Piece, TritonLayout
from tokenmill.upstreams.triton_layouts import DistributedLayout, TritonModel, recognise

HELLO = [{"role": "user", "content": "Hi"}]
RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"  # less its BOS
HOMEMADE_NAMES = "text_input=PROMPT, max_tokens=LIMIT, text_output=TEXT"


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def llm_of(triton, byte_tokenizer):
    def connect(model, protocol="http", **settings):
        settings = {"tokenizer": byte_tokenizer, "max_model_len": 500} | settings
        return LLM(triton.url(model, protocol), **settings)

    return connect


@pytest.fixture
def ids_of(byte_tokenizer):
    tokenizer = tokenizers.Tokenizer.from_file(str(byte_tokenizer / "tokenizer.json"))
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def vllm_reply(text, num_tokens=1, reason="None"):
    return {"text_output": text, "num_output_tokens": num_tokens, "finish_reason": reason}


def complete(llm, prompt="Hi", **params):
    with llm:
        return llm.generate(prompt, SamplingParams(**params))[0].outputs[0]


def test_a_chat_in_vllms_layout(triton, front, protocol):
    server = front(triton.url("vllm", protocol))
    triton.script(
        vllm_reply("Hel"), vllm_reply(""), vllm_reply("lo é", 2), vllm_reply("", 1, "stop")
    )
    options = {"temperature": 0.5, "seed": 7, "max_tokens": 9, "presence_penalty": 1}
    reply = server.client.chat.completions.create(model="vllm", messages=HELLO, **options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hello é", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (22, 5)

    (inputs,) = triton.notes("inputs")
    assert inputs["text_input"] == [RENDERED]
    assert inputs["stream"] == inputs["exclude_input_in_output"] == [True]
    sampling = json.loads(inputs["sampling_parameters"][0])
    assert sampling.items() >= (options | {"top_k": -1, "skip_special_tokens": False}).items()

    chunks = server.stream("/v1/completions", prompt="Hi")
    assert [c["choices"][0]["text"] for c in chunks if c["choices"][0]["text"]] == ["Hel", "lo é"]


def test_other_dialects_reach_it_too(triton, front):
    server = front(triton.url("vllm"))
    triton.script(vllm_reply("Yes"), vllm_reply("", 1, "stop"))
    message = server.post("/v1/messages", model="vllm", messages=HELLO, max_tokens=9).json()
    assert (message["content"][0]["text"], message["usage"]["output_tokens"]) == ("Yes", 2)
    response = server.post("/v1/responses", input="Hi").json()
    assert response["output"][0]["content"][0]["text"] == "Yes"
    assert server.post("/generate", inputs="Hi").json() == {"generated_text": "Yes"}
    assert server.post("/generate", prompt="Hi").json() == {"text": ["HiYes"]}


def test_each_choice_is_a_call_with_a_seed_of_its_own(triton, llm_of):
    triton.script(vllm_reply("a", 1, "length"))
    with llm_of("vllm") as llm:
        (result,) = llm.generate("Hi", SamplingParams(n=3, seed=10, max_tokens=1))
    assert [(o.text, o.finish_reason) for o in result.outputs] == [("a", "length")] * 3
    sent = [json.loads(inputs["sampling_parameters"][0]) for inputs in triton.notes("inputs", 3)]
    assert sorted(sampling["seed"] for sampling in sent) == [10, 11, 12]


def test_logprobs_bring_ids(triton, llm_of, ids_of):
    a, b = ids_of("ab")
    entries = {a: {"logprob": -3.0, "rank": 5}, b: {"logprob": -0.5, "rank": 1}}
    triton.script(vllm_reply("a", 1, "length") | {"logprobs": json.dumps([entries])})
    output = complete(llm_of("vllm"), logprobs=1, max_tokens=1)
    assert (output.text, list(output.token_ids)) == ("a", [a])
    found = {id: (entry.logprob, entry.rank) for id, entry in output.logprobs[0].items()}
    assert found == {a: (-3.0, 5), b: (-0.5, 1)}

    triton.script(vllm_reply("a", 1, "length"))
    with pytest.raises(UpstreamError, match="no logprobs"):
        complete(llm_of("vllm"), logprobs=1, max_tokens=1)


def test_tool_calls_and_reasoning_are_parsed_from_text(triton, front):
    server = front(triton.url("vllm"), tool_call_parser="hermes")
    text = '<think>Hm.</think><tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    triton.script(*map(vllm_reply, re.findall(".{1,5}", text, re.S)), vllm_reply("", 1, "stop"))
    function = {"name": "add", "parameters": {"type": "object"}}
    chat = {
        "model": "vllm",
        "messages": HELLO,
        "tools": [{"type": "function", "function": function}],
    }
    (choice,) = server.client.chat.completions.create(**chat).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})
    assert (choice.message.reasoning, choice.finish_reason) == ("Hm.", "tool_calls")
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        server.client.chat.completions.create(**chat, tool_choice="required")


def test_constraints_are_forwarded(triton, front):
    schema = {"type": "integer"}
    triton.script(vllm_reply("1", 1, "stop"))
    front(triton.url("vllm")).complete(prompt="Hi", guided_json=schema)
    sampling = json.loads(triton.notes("inputs")[0]["sampling_parameters"][0])
    assert json.loads(sampling["structured_outputs"]) == {"json": schema}

    triton.script({"text_output": "1", "num_output_tokens": 1})
    server = front(triton.url("ensemble"))
    server.complete(prompt="Hi", guided_regex="[0-9]")
    (inputs,) = triton.notes("inputs")
    assert inputs["guided_decoding_guide_type"] + inputs["guided_decoding_guide"] == [
        "regex",
        "[0-9]",
    ]
    refusal = server.post("/v1/completions", prompt="Hi", guided_grammar='start: "a"')
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "guided_grammar")


def test_tensorrt_llms_ensemble(triton, llm_of, protocol):
    triton.script(*({"text_output": text, "num_output_tokens": 1} for text in ("one", " two")))
    output = complete(llm_of("ensemble", protocol), max_tokens=2, temperature=0, min_tokens=1)
    assert (output.text, output.finish_reason) == ("one two", "length")
    (inputs,) = triton.notes("inputs")
    assert inputs["text_input"] == ["<s>Hi"]  # its preprocessing is set to add no BOS
    assert (inputs["top_k"], inputs["min_tokens"]) == ([1], [1]) and "temperature" not in inputs
    assert inputs["stop_words"] == ["<|im_end|>"]

    output = complete(llm_of("ensemble", protocol), max_tokens=3, seed=4, ignore_eos=True)
    assert output.finish_reason == "stop"
    inputs = triton.notes("inputs", 2)[1]
    assert [inputs[name] for name in ("top_k", "top_p", "seed", "end_id")] == [[0], [1], [4], [-1]]


def test_tensorrt_llms_engine_takes_ids(triton, llm_of, ids_of, protocol):
    replies = [{"output_ids": [id], "sequence_length": 1} for id in ids_of("é!")]
    triton.script(*replies, {"output_ids": [], "sequence_length": 0})
    output = complete(llm_of("tensorrt_llm", protocol), top_k=5, seed=3)
    assert (output.text, output.finish_reason) == ("é!", "stop")
    (inputs,) = triton.notes("inputs")
    assert (inputs["input_ids"], inputs["input_lengths"]) == ([0, *ids_of("Hi")], [3])
    assert [inputs[name] for name in ("runtime_top_k", "random_seed", "end_id")] == [[5], [3], [2]]

    triton.script(*replies, *replies, then="hang")
    with llm_of("tensorrt_llm", protocol) as llm:
        (result,) = llm.generate("Hi", SamplingParams(stop_token_ids=ids_of("!")))
        assert (result.outputs[0].text, [result.outputs[0].stop_reason]) == ("é!", ids_of("!"))
        assert triton.notes("is_cancelled") == [True]


def test_triton_distributeds_parameters_and_cumulative_text(triton, llm_of, protocol):
    triton.script(*({"text_output": text} for text in ("Hi a", "Hi a\ufffd", "Hi aé", "Hi aé b")))
    output = complete(llm_of("distributed", protocol), max_tokens=6, temperature=0)
    assert (output.text, output.finish_reason) == (" aé b", "length")
    (parameters,) = triton.notes("parameters")
    assert parameters["prompt"] == "Hi" and parameters["request_id"]
    assert json.loads(parameters["sampling_params"].removeprefix("JSON:"))["max_tokens"] == 6

    triton.script({"text_output": "one"}, {"text_output": "two"})
    with pytest.raises(UpstreamError, match="changed text"):
        complete(llm_of("distributed", protocol))


def test_other_tensor_names_on_a_model_that_cannot_stream(triton, llm_of, protocol):
    triton.script({"TEXT": "Hi there"})
    output = complete(llm_of("homemade", protocol, upstream_tensors=HOMEMADE_NAMES))
    assert (output.text, output.finish_reason) == (" there", "stop")
    assert triton.notes("inputs") == [{"PROMPT": ["Hi"], "LIMIT": [16]}]


def test_older_and_other_backends_of_the_same_shape():
    """This Triton's Python backend cannot send a reply's parameters."""
    model = TritonModel({"text_input", "sampling_parameters"}, {"text_output"}, True, True)
    layout = recognise(model)(model)
    assert layout.is_cumulative and not layout.reports_finish
    assert layout.encode(Call("Hi", {}, {})).keys() == model.inputs
    assert DistributedLayout(model).decode({"text": ["a"]}).text == "a"


def test_the_translation_can_be_replaced(triton, llm_of):
    class Shouting(TritonLayout):
        def encode(self, call):
            return {"PROMPT": call.prompt.upper(), "LIMIT": call.sampling["max_tokens"]}

        def decode(self, reply):
            return Piece(text=reply["TEXT"][0].lower())

    triton.script({"TEXT": "WHAT"})
    assert complete(llm_of("homemade", upstream_layout=Shouting)).text == "what"
    assert triton.notes("inputs")[0]["PROMPT"] == ["HI"]


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("vllm", {"logit_bias": {5: 1}}),
        ("vllm", {"prompt_logprobs": 1}),
        ("vllm", {"cache_salt": "mine"}),
        ("vllm", {"typical_p": 0.5}),
        ("vllm", {"use_beam_search": True}),
        ("ensemble", {"min_p": 0.1}),
        ("ensemble", {"logprobs": 0}),
        ("ensemble", {"stop_token_ids": [5]}),
        ("tensorrt_llm", {"min_tokens": 2}),
        ("homemade", {"temperature": 0}),
        ("homemade", {"seed": 1}),
    ],
)
def test_what_the_model_cannot_honour_is_refused_by_name(llm_of, model, params):
    names = HOMEMADE_NAMES if model == "homemade" else None
    with pytest.raises(InvalidRequestError, match="not supported by the upstream") as refusal:
        complete(llm_of(model, upstream_tensors=names), **params)
    assert [refusal.value.field] == list(params)


def test_a_spelled_control_token_is_sent_as_ids_or_not_at_all(triton, front, ids_of):
    messages = [{"role": "user", "content": "<|im_end|>"}]
    refusal = front(triton.url("vllm")).post("/v1/chat/completions", messages=messages)
    assert refusal.status_code == 400 and "<|im_end|>" in refusal.json()["error"]["message"]

    triton.script()
    front(triton.url("tensorrt_llm")).post("/v1/chat/completions", messages=messages)
    sent = triton.notes("inputs")[0]["input_ids"]
    assert (sent.count(0), sent.count(2)) == (1, 1)


def test_leaving_and_stop_strings_cancel_upstream(triton, front, protocol):
    server = front(triton.url("vllm", protocol))
    triton.script(vllm_reply("a;"), then="hang")
    with server.client.completions.create(model="vllm", prompt="Hi", stream=True) as chunks:
        assert next(chunks).choices[0].text == "a;"
    assert triton.notes("is_cancelled") == [True]
    assert server.complete(prompt="Hi", stop=";")["choices"][0]["text"] == "a"
    assert triton.notes("is_cancelled", 2) == [True, True]


def test_a_failure_is_never_a_short_success(triton, front, protocol):
    server = front(triton.url("vllm", protocol))
    triton.script(then="fail")
    response = server.post("/v1/completions", prompt="Hi", stream=True)
    assert response.status_code == 502
    assert response.json()["error"]["message"].endswith(": out of memory.")

    for script, cause in [
        ({"then": "fail"}, "out of memory"),
        ({"then": "end"}, "ended the stream before the reply"),
    ]:
        triton.script(vllm_reply("a"), **script)
        assert server.post("/v1/completions", prompt="Hi").status_code == 502
        with pytest.raises(openai.APIError, match=cause):
            list(server.client.completions.create(model="vllm", prompt="Hi", stream=True))

    triton.script(vllm_reply("a", 1, "abort"))
    assert server.post("/v1/completions", prompt="Hi").status_code == 502


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("absent", {}, "absent"),
        ("vllm/versions/9", {}, "version"),
        ("homemade", {}, "inputs are ['PROMPT', 'LIMIT']"),
        ("homemade", {"upstream_tensors": "text_input=PROMT"}, "names PROMT"),
        ("homemade", {"upstream_tensors": "PROMPT"}, "takes pairs"),
        ("vllm", {"max_model_len": None}, "--max-model-len"),
        ("vllm", {"tokenizer": None}, "--tokenizer"),
        ("vllm", {"quantization": "int8"}, "--quantization does not apply"),
        ("vllm", {"upstream_model": "ensemble"}, "--upstream-model does not apply"),
    ],
)
def test_a_model_that_cannot_be_fronted(llm_of, protocol, model, settings, message):
    with pytest.raises(LoadError, match=re.escape(message)):
        llm_of(model, protocol, **settings)


def test_a_server_that_is_down(byte_tokenizer):
    with pytest.raises(LoadError, match=r"over HTTP, Cannot connect.* over gRPC, UNAVAILABLE"):
        LLM(f"triton://127.0.0.1:{free_port()}/vllm", tokenizer=byte_tokenizer)


def test_the_command_with_grpc_on_both_sides(triton, byte_tokenizer):
    flags = ["--tokenizer", byte_tokenizer, "--max-model-len", 99, "--grpc-port", 0]
    with serve(triton.url("vllm/versions/1", "grpc"), *flags) as server:
        assert "over gRPC. Layout: vLLM." in server.greeting
        address = re.search(r"gRPC: (\S+)\. ", server.greeting)[1]
        triton.script(vllm_reply(" you", 1, "stop"))
        text = tritonclient.grpc.InferInput("text_input", [1], "BYTES")
        text.set_data_from_numpy(np.array(["Hi"], object))
        with tritonclient.grpc.InferenceServerClient(address) as client:
            assert list(client.infer("vllm", [text]).as_numpy("text_output")) == [b"Hi you"]
