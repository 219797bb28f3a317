"""A real Triton Inference Server on loopback, whose models have the real backends' tensors."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from tests.support.servers import DEADLINE_S

VENV = Path(__file__).parents[2] / ".venv-triton"

_PYTHON = "{}.{}".format(*sys.version_info)
_TENSORRT_SAMPLING = (
    "temperature:FP32 repetition_penalty:FP32 presence_penalty:FP32 frequency_penalty:FP32 "
    "end_id:INT32 exclude_input_in_output:BOOL"
)
_TENSORRT_TEXT = {
    "inputs": "text_input:STRING! max_tokens:INT32! stream:BOOL top_k:INT32 top_p:FP32 "
    "seed:UINT64 min_tokens:INT32 stop_words:STRING* bad_words:STRING* "
    "guided_decoding_guide_type:STRING guided_decoding_guide:STRING "
    f"return_num_output_tokens:BOOL {_TENSORRT_SAMPLING}",
    "outputs": "text_output:STRING* num_output_tokens:INT32",
    "max_batch_size": 8,
}
# A tensor is NAME:TYPE, then ! if it is required and a * for each axis of any length.
_MODELS = {
    "vllm": {
        "inputs": "text_input:STRING! stream:BOOL sampling_parameters:STRING "
        "exclude_input_in_output:BOOL return_finish_reason:BOOL return_logprobs:BOOL "
        "return_num_output_tokens:BOOL",
        "outputs": "text_output:STRING* finish_reason:STRING* logprobs:STRING* "
        "num_output_tokens:UINT32*",
    },
    "preprocessing": _TENSORRT_TEXT
    | {"parameters": {"add_special_tokens": {"string_value": "False"}}},
    "tensorrt_llm": {
        "inputs": "input_ids:INT32*! input_lengths:INT32! request_output_len:INT32! "
        "streaming:BOOL runtime_top_k:INT32 runtime_top_p:FP32 random_seed:UINT64 "
        + _TENSORRT_SAMPLING,
        "outputs": "output_ids:INT32** sequence_length:INT32*",
        "max_batch_size": 8,
    },
    "distributed": {"inputs": "", "outputs": "text_output:STRING*"},
    "homemade": {
        "inputs": "PROMPT:STRING! LIMIT:INT32!",
        "outputs": "TEXT:STRING",
        "model_transaction_policy": {"decoupled": False},
    },
}


@dataclass
class Triton:
    folder: Path
    ports: dict

    def url(self, model, protocol="http"):
        return f"triton://127.0.0.1:{self.ports[protocol]}/{model}"

    def script(self, *replies, then="end"):
        """Sets what every model answers from now on: these outputs, and then end, fail or hang."""
        (self.folder / "script.json").write_text(json.dumps({"replies": replies, "then": then}))
        (self.folder / "notes.jsonl").write_text("")

    def notes(self, key, count=1):
        """Waits until the models have made so many notes with this key."""

        def read():
            *lines, _ = (self.folder / "notes.jsonl").read_text().split("\n")
            values = [note[key] for note in map(json.loads, lines) if key in note]
            return len(values) >= count and values

        return _wait_for(read)


@contextlib.contextmanager
def run_triton(folder):
    bundle = VENV / f"lib/python{_PYTHON}/site-packages/pytriton/tritonserver"
    backend = shutil.copytree(bundle / "backends/python", folder / "backends/python")
    shutil.copy(bundle / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub", backend)
    _write_models(folder / "models")
    ports = {"http": free_port(), "grpc": free_port()}
    command = [
        bundle / "bin/tritonserver",
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={folder / 'backends'}",
        "--allow-metrics=false",
        "--disable-auto-complete-config",
        *(f"--{name}-address=127.0.0.1" for name in ports),
        *(f"--{name}-port={port}" for name, port in ports.items()),
    ]
    libraries = [Path(sys.base_prefix) / "lib", bundle.parents[1] / "nvidia_pytriton.libs"]
    environment = {
        "PATH": f"{VENV / 'bin'}:{os.defpath}",  # which chooses the models' packages
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        "OPENBLAS_NUM_THREADS": "1",
    }
    log_path = folder / "log.txt"
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):

        def is_ready():
            assert process.poll() is None, log_path.read_text()
            with contextlib.suppress(httpx2.TransportError):
                return client.get(f"http://127.0.0.1:{ports['http']}/v2/health/ready").is_success

        try:
            with httpx2.Client() as client:
                _wait_for(is_ready)
            yield Triton(folder, ports)
        finally:
            process.send_signal(signal.SIGINT)  # killing it would leave its shared memory behind
            process.wait(DEADLINE_S)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _write_models(root):
    for name, model in _MODELS.items():
        config = _config(**model)
        config.backend = "python"
        config.instance_group.add(kind="KIND_CPU")
        _write_config(root / name, config)
        shutil.copy(Path(__file__).with_name("triton_model.py"), root / name / "1/model.py")

    ensemble = _config(**_TENSORRT_TEXT, platform="ensemble")
    ensemble.ensemble_scheduling.step.add(
        model_name="preprocessing",
        model_version=-1,
        input_map={entry.name: entry.name for entry in ensemble.input},
        output_map={entry.name: entry.name for entry in ensemble.output},
    )
    _write_config(root / "ensemble", ensemble)


def _config(inputs, outputs, **settings):
    def declare(tensor):
        name, kind = tensor.split(":")
        dims = [-1] * kind.count("*") or [1]
        return {"name": name, "data_type": f"TYPE_{kind.rstrip('*!')}", "dims": dims}

    return model_config_pb2.ModelConfig(
        input=[declare(tensor) | {"optional": "!" not in tensor} for tensor in inputs.split()],
        output=map(declare, outputs.split()),
        **{"model_transaction_policy": {"decoupled": True}} | settings,
    )


def _write_config(folder, config):
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config))


def _wait_for(attempt):
    deadline_s = time.monotonic() + DEADLINE_S
    while not (result := attempt()):
        assert time.monotonic() < deadline_s
        time.sleep(0.02)
    return result
