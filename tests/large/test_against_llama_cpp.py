"""A GGUF file of each family gives the next token's logprobs that llama.cpp gives.

This is what shows that the tests' converter writes the files that llama.cpp's does. It needs
`llama-server` on the PATH.
"""

import contextlib
import shutil
import socket
import subprocess

import httpx2
import numpy as np
import pytest

from tests.support.checkpoints import make_tiny
from tests.support.gguf_files import CONVERTIBLE, write_gguf
from tests.support.scoring import random_ids
from tests.support.servers import wait_until
from tests.support.tiny_configs import TINY, VOCAB_SIZE
from tokenmill import LLM, SamplingParams

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")

PROMPTS = [random_ids(length) for length in (3, 60, 300)]
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": ["a", "b", "ab", *(f"t{id}" for id in range(3, VOCAB_SIZE))],
    "tokenizer.ggml.merges": ["a b"],
}
# llama.cpp rounds YaRN's bounds even for gpt-oss, whose config says not to. Here they are 0 and 4.
WHOLE_BOUNDS = {"rope_theta": (175 / (2 * np.pi)) ** (11 / 3.9999)}
CHANGES = {
    "gpt_oss": {"rope_parameters": TINY["gpt_oss"]["rope_parameters"] | WHOLE_BOUNDS},
    # It does not apply these families' windows.
    **{name: {"sliding_window": None} for name in ("mistral", "mixtral", "phi3")},
    "qwen2": {"hidden_size": 132},  # it wants the heads to fill the hidden size
}


@contextlib.contextmanager
def llama_server(path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = f"--port {port} -t 1 -c 512 -np 1 -fa off -ctk f32 -ctv f32 --no-warmup -fit off"
    with (
        subprocess.Popen(["llama-server", "-m", path, *settings.split()]) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):

        def is_ready():
            assert process.poll() is None
            with contextlib.suppress(httpx2.TransportError):
                return client.get("/health").is_success

        try:
            wait_until(is_ready)
            yield client
        finally:
            process.terminate()


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_the_likeliest_tokens(name, tmp_path):
    make_tiny(name, **CONVERTIBLE[name] | CHANGES.get(name, {})).save_pretrained(tmp_path)
    path = write_gguf(tmp_path, tmp_path / "model.gguf", metadata=VOCABULARY)
    with LLM(path, threads=1) as llm:
        ours = llm.generate(PROMPTS, SamplingParams(max_tokens=1, logprobs=20))
    with llama_server(path) as client:
        for prompt, output in zip(PROMPTS, ours, strict=True):
            body = {"prompt": prompt, "n_predict": 1, "n_probs": 10, "cache_prompt": False}
            (step,) = client.post("/completion", json=body).json()["completion_probabilities"]
            (logprobs,) = output.outputs[0].logprobs
            errors = [top["logprob"] - logprobs[top["id"]].logprob for top in step["top_logprobs"]]
            assert len(errors) == 10 and np.abs(errors).max() < 0.01
