"""Triton's own clients, unmodified, over HTTP and gRPC."""

import copy
import functools
import json
import queue
import socket
import subprocess
import sys
import threading
import types

import grpc
import httpx2
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.checkpoints import SMOLLM
from tests.support.servers import DEADLINE_S, run_command, serve_in_thread
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load

PROMPT = "One, two,"
SEQUEL = " three, four"
GREEDY = json.dumps({"temperature": "0", "max_tokens": 3})  # the backend's samples quote numbers
ROUTE = f"/v2/models/{SMOLLM}"


@pytest.fixture(scope="module")
def served():
    model = load(ModelConfig(model=SMOLLM, threads=1, max_model_len=4000)).model
    with serve_in_thread(model, with_grpc=True) as running:
        running.loaded_model = model
        running.addresses = {
            tritonclient.http: running.url.removeprefix("http://"),
            tritonclient.grpc: running.grpc_address,
        }
        yield running


@pytest.fixture(params=[tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def api(request):
    return request.param


@pytest.fixture
def client(served, api):
    with api.InferenceServerClient(served.addresses[api]) as connected:
        yield connected


@pytest.fixture
def stream(served):
    """`send` starts a request on one gRPC stream, and `receive` gives a (result, error)."""
    replies = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(served.addresses[tritonclient.grpc]) as client:
        client.start_stream(lambda result, error: replies.put((result, error)))
        yield types.SimpleNamespace(
            client=client,
            send=lambda values, **options: client.async_stream_infer(
                SMOLLM, tensors(tritonclient.grpc, values), **options
            ),
            receive=functools.partial(replies.get, timeout=DEADLINE_S),
        )


@pytest.fixture
def was_cancelled(served, monkeypatch):
    event, submit = threading.Event(), served.loaded_model.source.submit

    def watched(job, deliver):
        handle = submit(job, deliver)
        return types.SimpleNamespace(cancel=lambda: (handle.cancel(), event.set()))

    monkeypatch.setattr(served.loaded_model.source, "submit", watched)
    return event


def tensors(api, values, shape=(-1,), **options):
    kinds = {str: object, int: np.int32, float: np.float32}
    inputs = []
    for name, value in values.items():
        array = np.array(value, kinds.get(type(np.ravel(value).tolist()[0]))).reshape(shape)
        inputs.append(api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, **options)
    return inputs


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def test_health_metadata_and_config(client, api):
    as_json = {"as_json": True} if api is tritonclient.grpc else {}
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(SMOLLM) and client.is_model_ready(SMOLLM, "1")
    assert not client.is_model_ready("other") and not client.is_model_ready(SMOLLM, "2")
    assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
    first = client.get_model_metadata(SMOLLM, **as_json)["inputs"][0]
    assert (first["name"], first["datatype"]) == ("text_input", "BYTES")
    config = client.get_model_config(SMOLLM, "1", **as_json)
    config = config.get("config", config)
    assert config["model_transaction_policy"]["decoupled"]
    assert config["input"][0]["data_type"] == "TYPE_STRING"
    assert SMOLLM in json.dumps(client.get_model_repository_index(**as_json))


def test_infer_in_vllms_layout(client, api):
    switches = ["finish_reason", "logprobs", "cumulative_logprob"]
    switches += ["num_input_tokens", "num_output_tokens"]
    values = {"text_input": PROMPT, "sampling_parameters": GREEDY}
    values |= {f"return_{name}": True for name in switches}
    get = client.infer(SMOLLM, tensors(api, values), request_id="7", priority=1).as_numpy
    assert list(get("text_output")) == [(PROMPT + SEQUEL).encode()]
    assert list(get("finish_reason")) == [b"length"]
    assert (list(get("num_input_tokens")), list(get("num_output_tokens"))) == ([4], [3])
    entries = [next(iter(position.values())) for position in json.loads(get("logprobs")[0])]
    assert "".join(entry["decoded_token"] for entry in entries) == SEQUEL
    assert get("cumulative_logprob")[0] == pytest.approx(sum(e["logprob"] for e in entries))

    inputs = tensors(api, {"text_input": PROMPT, "exclude_input_in_output": True})
    result = client.infer(SMOLLM, inputs, parameters={"temperature": 0, "stop": ","})
    assert list(result.as_numpy("text_output")) == [b" three"]


def test_infer_in_tensorrt_llms_layout(client, api):
    def infer(**values):
        values = {"text_input": PROMPT, "max_tokens": 3, "exclude_input_in_output": True} | values
        return client.infer(SMOLLM, tensors(api, values, shape=(1, -1))).as_numpy

    get = infer(bad_words="", stop_words=["", ","], return_log_probs=True)
    assert list(get("text_output")) == [b" three,"]  # greedy unless told, and the stop word stays
    assert get("output_log_probs").shape == (1, 1, 2)
    assert get("output_log_probs").sum() == pytest.approx(get("cum_log_probs").item())
    assert list(infer(max_tokens=1, return_context_logits=False)("text_output")) == [b" three"]
    assert len(set(infer(beam_width=2, max_tokens=2)("text_output"))) == 2
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": " five"}
    assert list(infer(**guide)("text_output")) == [b" five"]


def test_tensors_as_json_or_as_bytes(served):
    api = tritonclient.http
    inputs = tensors(api, {"text_input": "é", "max_tokens": 0}, binary_data=False)
    inputs += tensors(api, {"temperature": 0.5})
    outputs = [api.InferRequestedOutput("text_output", binary_data=False)]
    outputs += [api.InferRequestedOutput("num_output_tokens")]
    with api.InferenceServerClient(served.addresses[api]) as client:
        result = client.infer(SMOLLM, inputs, outputs=outputs, request_id="mine")
    assert result.get_response()["id"] == "mine"
    assert result.get_output("text_output")["data"] == ["é"]
    assert result.get_output("num_output_tokens")["parameters"] == {"binary_data_size": 4}
    assert result.as_numpy("num_output_tokens").tolist() == [[0]]


def test_grpc_tensors_in_typed_lists(served):
    request = tritonclient.grpc.service_pb2.ModelInferRequest(model_name=SMOLLM)
    text = {"bytes_contents": [PROMPT.encode()]}
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1], contents=text)
    request.inputs.add(
        name="max_tokens", datatype="INT32", shape=[1], contents={"int_contents": [1]}
    )
    with grpc.insecure_channel(served.addresses[tritonclient.grpc]) as channel:
        reply = tritonclient.grpc.service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
            request
        )
    assert list(tritonclient.grpc.InferResult(reply).as_numpy("text_output")) == [
        b"One, two, three"
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": "x"}, "input 'image' is not supported"),
        ({"return_context_logits": True}, "'return_context_logits' is not supported"),
        ({"text_input": ["a", "b"]}, "text_input has 2 elements"),
        ({"text_input": ""}, "empty"),
        ({"text_input": 5}, "text_input"),
        ({"stream": True}, "stream is true"),
        ({"sampling_parameters": "[1]"}, "sampling_parameters must hold a JSON object"),
        ({"sampling_parameters": '{"lora_name": "x"}'}, "'lora_name' is not supported"),
        ({"sampling_parameters": '{"top_p": "much"}'}, "top_p"),
        ({"max_tokens": 1, "num_return_sequences": 999}, "num_return_sequences must be"),
        ({"max_tokens": 1, "guided_decoding_guide": "a"}, "guided_decoding_guide_type"),
    ],
)
def test_a_bad_request(client, api, values, message):
    with pytest.raises(InferenceServerException, match=message) as refusal:
        client.infer(SMOLLM, tensors(api, {"text_input": PROMPT} | values))
    assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_an_unknown_model(client, api):
    with pytest.raises(InferenceServerException, match=SMOLLM) as refusal:
        client.infer("other", tensors(api, {"text_input": PROMPT}))
    assert refusal.value.status() in ("404", "StatusCode.NOT_FOUND")


@pytest.mark.parametrize(
    ("entry", "raw", "message"),
    [
        ({}, b"\x09\0\0\0ab", "do not fit"),
        ({}, b"\x01\0\0\0ab", "do not fit"),
        ({}, b"\x01\0\0\0\xff", "not UTF-8"),
        ({"shape": [2**40]}, b"", "at most"),
        ({"shape": [-1, -1]}, b"\0\0\0\0", "at most"),
        ({"datatype": "INT32"}, b"abc", "do not fit"),
        ({"datatype": "TEXT"}, b"a", "unknown datatype"),
        ({"parameters": {"binary_data_size": 9}}, b"a", "adds up to 9"),
        ({"parameters": {"shared_memory_region": "x"}}, b"", "shared_memory_region"),
    ],
)
def test_faulty_binary_tensors(served, entry, raw, message):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
    tensor |= {"parameters": {"binary_data_size": len(raw)}} | entry
    head = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    response = httpx2.post(f"{served.url}{ROUTE}/infer", content=head + raw, headers=headers)
    assert response.status_code == 400 and message in response.json()["error"]


def test_generate(served):
    parameters = {"stream": False, "temperature": 0, "max_tokens": 3}
    reply = served.post(f"{ROUTE}/generate", id="7", text_input=PROMPT, parameters=parameters)
    envelope = {"id": "7", "model_name": SMOLLM, "model_version": "1"}
    assert reply.json() == envelope | {"text_output": PROMPT + SEQUEL}
    words = {"bad_words": "", "stop_words": ""}
    reply = served.post(f"{ROUTE}/versions/1/generate", text_input=PROMPT, max_tokens=3, **words)
    assert reply.json()["text_output"] == PROMPT + SEQUEL
    assert served.post("/v2/nothing").json().keys() == {"error"}


def test_generate_stream_has_a_row_for_each_sample(served):
    sampling = json.dumps({"n": 2, "seed": 1, "max_tokens": 3})
    body = {"text_input": PROMPT, "sampling_parameters": sampling, "return_finish_reason": True}
    whole = served.post(f"{ROUTE}/generate", **body, exclude_input_in_output=True).json()
    response = served.post(f"{ROUTE}/generate_stream", **body, stream=True)
    frames = [
        json.loads(frame.removeprefix("data: ")) for frame in response.text.split("\n\n")[:-1]
    ]
    columns = zip(*(frame["text_output"] for frame in frames), strict=True)
    assert list(map("".join, columns)) == whole["text_output"]
    assert frames[0]["finish_reason"] == ["None", "None"]
    assert frames[-1]["finish_reason"] == whole["finish_reason"]


def test_one_grpc_stream_carries_many_requests(stream):
    values = {"text_input": PROMPT, "sampling_parameters": GREEDY, "stream": True}
    stream.send(values, request_id="flagged")
    stream.send(values | {"exclude_input_in_output": False}, request_id="bad")
    stream.send(values, request_id="empty", enable_empty_final_response=True)
    texts, errors, num_open = {"flagged": [], "empty": []}, [], 3
    while num_open:
        result, error = stream.receive()
        if error:
            errors.append(error.message())
        else:
            texts[result.get_response().id].append(result.as_numpy("text_output"))
        num_open -= bool(error) or is_final(result)
    assert len(errors) == 1 and "exclude_input_in_output" in errors[0]
    assert texts["empty"].pop() is None
    assert [b"".join(np.concatenate(pieces)).decode() for pieces in texts.values()] == [SEQUEL] * 2


ENDLESS = {"text_input": PROMPT, "max_tokens": 3900, "end_id": -1, "stream": True}


def test_cancelling_a_grpc_stream_ends_its_work(stream, was_cancelled):
    stream.send(ENDLESS)
    assert not is_final(stream.receive()[0])
    stream.client.stop_stream(cancel_requests=True)
    assert was_cancelled.wait(DEADLINE_S)


def test_the_stop_tensor_ends_one_request(stream, was_cancelled):
    stream.send(ENDLESS, request_id="1")
    assert not is_final(stream.receive()[0])
    stream.send({"stop": True}, request_id="1")
    while not is_final(stream.receive()[0]):
        pass
    assert was_cancelled.wait(DEADLINE_S)
    stream.send(ENDLESS | {"max_tokens": 1}, request_id="2")
    assert stream.receive()[0].get_response().id == "2"


def test_shutting_down_waits_for_an_open_grpc_stream(served):
    closed, replies = threading.Event(), queue.SimpleQueue()
    model = copy.copy(served.loaded_model)
    model.close = closed.set
    with serve_in_thread(model, with_grpc=True) as running:
        client = tritonclient.grpc.InferenceServerClient(running.grpc_address)
        client.start_stream(lambda result, error: replies.put(result))
        client.async_stream_infer(SMOLLM, tensors(tritonclient.grpc, ENDLESS | {"max_tokens": 1}))
        replies.get(timeout=DEADLINE_S)
        # The stream is still open when the shutdown starts.
        threading.Timer(0.5, lambda: (replies.put(closed.is_set()), client.close())).start()
    assert replies.get(timeout=DEADLINE_S) is False and closed.is_set()


def test_llama_indexs_client(served):
    from llama_index.llms.nvidia_triton import NvidiaTriton

    llm = NvidiaTriton(server_url=served.addresses[tritonclient.grpc], tokens=4)  # it drops one
    llm.model_name = SMOLLM
    assert llm.complete(PROMPT).text == SEQUEL


def test_a_busy_grpc_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_command("serve", SMOLLM, "--port", 0, "--grpc-port", taken.getsockname()[1])
    assert result.returncode == 1 and "choose another --grpc-port" in result.stderr


def test_plain_serving_imports_neither_grpc_nor_a_client():
    code = (
        "import sys, tokenmill.cli.main, tokenmill.loader.load, tokenmill.server.http_server\n"
        "print(*{'grpc', 'tritonclient', 'aiohttp', 'tokenmill.core.io_loop'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
