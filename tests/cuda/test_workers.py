"""A model split over two workers: gloo under the interpreter, and NCCL on GPUs."""

import contextlib
import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tests.support.checkpoints import make_tiny
from tests.support.cuda import RUNS_ALL_CASES, SETTINGS, TooLargeBatch, cases, load, needs_gpus
from tests.support.interpreter import SITE_SCRIPT
from tests.support.scoring import TOKEN_IDS, model_scores, our_scores, random_ids
from tokenmill import LoadError, SamplingParams
from tokenmill.backends.cuda.sharding import Rank
from tokenmill.checkpoints.tensors import RandomTensors
from tokenmill.core.errors import EngineStoppedError
from tokenmill.models.families import describe

DEADLINE_S = 120
# The first has biases, and one KV head for both GPUs. No width divides evenly.
MODELS = {
    "llama-biased-tied": {
        "num_attention_heads": 4,
        "hidden_size": 28,
        "intermediate_size": 31,
        "num_hidden_layers": 1,
    },
    "glm4_moe": {},
    "gemma4_text": {},
    "gemma4-experts": {},
    "gpt_oss": {},
    "deepseek_v3": {},
    "opt-350m": {"num_attention_heads": 4, "hidden_size": 68},
    # The GPUs share Mamba's one group, and so its norm.
    "granitemoehybrid": {"num_local_experts": 0},
    "nemotron_h": {},
    "qwen3_5_text": {},
    "qwen3_next": {},
    "lfm2": {},
}


def workers_of(process):
    listed = psutil.process_iter(["ppid", "cmdline"])
    children = (own for own in listed if own.info["ppid"] == process.pid)
    return [
        own for own in children if "tokenmill.backends.cuda.worker" in (own.info["cmdline"] or ())
    ]


@pytest.mark.parametrize(
    ("name", "is_killed"), cases([("llama-biased-tied", True)], [(name, False) for name in MODELS])
)
def test_two_workers_are_right_and_exact_until_one_fails(tmp_path, monkeypatch, name, is_killed):
    needs_gpus(2)
    model = make_tiny(name, **MODELS[name])
    model.save_pretrained(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(SITE_SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    with load(tmp_path, tensor_parallel_size=2) as llm:
        prompt, params = TOKEN_IDS[:5], SamplingParams(max_tokens=3, seed=1, logprobs=0)
        (choice,) = llm.generate([prompt], params)[0].outputs
        scores = our_scores(llm, prompt + choice.token_ids)
        assert np.abs(scores - model_scores(model, prompt + choice.token_ids)).max() < 0.001
        pairs = zip(choice.logprobs, choice.token_ids, strict=True)
        assert [own[token_id].logprob for own, token_id in pairs] == scores[-3:].tolist()

        stream = llm.stream(prompt, replace(params, max_tokens=600, ignore_eos=True))
        workers = workers_of(psutil.Process())
        assert len(workers) == 2
        next(stream)
        if is_killed:
            workers[1].kill()
        else:
            monkeypatch.setattr("tokenmill.engine.core.build_forward", lambda *_: TooLargeBatch())
        how = ", with status -9" if is_killed else ". The GPU ran out of memory"
        with pytest.raises(EngineStoppedError, match=rf"The worker for GPU \d has ended{how}"):
            list(stream)
        assert not any(worker.is_running() for worker in workers)
        assert not llm._executor.model.source.is_healthy


@pytest.mark.parametrize("victim", cases(["server"], ["worker"]))
def test_a_killed_process_takes_the_workers_with_it(tiny, victim):
    needs_gpus(2)
    settings = SETTINGS | {"tensor_parallel_size": 2}
    script = f"import tokenmill; tokenmill.LLM({str(tiny('mistral'))!r}, **{settings})"
    with psutil.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as server:
        while len(workers := workers_of(server)) < 2:  # then they are loading
            with contextlib.suppress(psutil.TimeoutExpired):
                pytest.fail(f"It ended with {server.wait(0.05)}: {server.stderr.read()}")
        (server if victim == "server" else workers[0]).kill()
        # The workers hold the pipe too, so it closes only once they are gone.
        errors = server.communicate(timeout=DEADLINE_S)[1]
    assert victim == "server" or "LoadError: The worker for GPU 0 has ended" in errors


@pytest.mark.skipif(not RUNS_ALL_CASES, reason="left to make test-gpu")
def test_health_turns_503_when_an_idle_worker_dies(tiny):
    needs_gpus(2)
    servers = pytest.importorskip("tests.support.servers")
    flags = "--device", "cuda", "--tensor-parallel-size", 2, "--kv-cache-memory", "16MiB"
    with servers.serve(tiny("mistral"), *flags) as server:
        assert server.complete(prompt=[5, 6], max_tokens=1)["usage"]["completion_tokens"] == 1
        workers = workers_of(psutil.Process(server.process.pid))
        workers[0].kill()
        assert psutil.wait_procs(workers, DEADLINE_S)[1] == []
        assert server.post("/v1/completions", prompt=[5, 6]).status_code == 503
        assert server.get("/health").status_code == 503


@pytest.mark.parametrize("num_gpus", [2, 8])
def test_each_gpu_holds_only_its_share(num_gpus):
    model = describe({"model_type": "mixtral", "num_hidden_layers": 1}).bind(
        RandomTensors("float16")
    )
    for index, matrix in itertools.product(range(num_gpus), model.matrices):
        size = np.prod(Rank(index, num_gpus).shard(matrix).shape)
        num_copies = 1 if matrix.role == "router" else num_gpus
        assert size * num_copies == sum(matrix.num_rows) * matrix.num_columns


def test_heads_that_do_not_divide_are_refused(tiny, monkeypatch):
    monkeypatch.setattr("tokenmill.loader.load.check_gpus", lambda count: None)
    with pytest.raises(LoadError, match=r"--tensor-parallel-size can be 1, 2, 6\."):
        load(tiny("mistral"), tensor_parallel_size=3)


@pytest.mark.parametrize("num_gpus", cases([1], [2]))
def test_pages_come_back_from_disk_with_the_same_bits(tmp_path, monkeypatch, num_gpus):
    needs_gpus(num_gpus)
    make_tiny(
        "llama",
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=2,
        num_key_value_heads=2,
    ).save_pretrained(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(SITE_SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tokenmill.engine.cache.disk.MIN_TOKENS", 1)
    results = []
    for _ in range(2):
        with load(tmp_path, tensor_parallel_size=num_gpus, prefix_cache_dir=tmp_path) as llm:
            params = SamplingParams(max_tokens=1, seed=1, logprobs=1)
            results += llm.generate([random_ids(34)], params)
    cold, warm = results
    assert warm.num_cached_tokens == 32 and warm.outputs == cold.outputs
