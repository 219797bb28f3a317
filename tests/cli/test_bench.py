import asyncio
import contextlib
import json
import socket

import pytest
from typer.testing import CliRunner

from tests.support.checkpoints import save_babbler
from tests.support.servers import run_command, serve_in_thread
from tokenmill.cli.bench.client import Client, Timing, repeated_share
from tokenmill.cli.bench.workloads import CROWD, PREFILL, SOLO, summarize
from tokenmill.cli.main import app
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


def test_the_figures_follow_their_definitions():
    solo = summarize(SOLO, [[Timing(32, 5, 10, [12, 12.5, 13, 14])]])
    assert (solo.tokens_per_s, solo.prompt_tokens_per_s) == (2, 16)
    assert (solo.first_token_ms[99], solo.between_tokens_ms[50]) == (2000, 500)
    prefill = summarize(PREFILL, [[Timing(1024, 1, 0, [s])] for s in (1, 8, 4)])
    assert (prefill.tokens_per_s, prefill.between_tokens_ms) == (256, {})
    crowd = summarize(CROWD, [[Timing(64, 6, 0, [1, 2]), Timing(64, 6, 1, [3, 4])]])
    assert (crowd.tokens_per_s, crowd.prompt_tokens_per_s) == (3, None)


def test_a_local_model_gives_a_table_json_and_a_plot(tiny, tmp_path):
    outputs = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
    result = run_command("bench", tiny("llama"), "--quantization", "int8", "--repeats", 1, *outputs)
    assert result.returncode == 0, result.stderr
    assert "Solo decode reaches" in result.stdout and "context: prefill, long" in result.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    names = [entry["workload"]["name"].split()[0] for entry in report["results"]]
    assert names == ["solo", "crowd", "poisson", "poisson", "poisson"]
    assert report["server"]["weight_format"] == "int8" and report["read_bytes_per_s"] > 0
    assert "Time to first token" in (tmp_path / "out.svg").read_text()


def test_a_server_that_drafts_gains_nothing_from_the_replies(tmp_path):
    async def complete(may_speculate):
        async with contextlib.aclosing(Client(server.url, may_speculate=may_speculate)) as client:
            await client.choose_model(None)
            return await client.complete(SOLO.num_prompt_tokens, SOLO.num_output_tokens)

    config = ModelConfig(model=str(save_babbler(tmp_path)), load_format="dummy", threads=1)
    model = load(config).model
    with serve_in_thread(model) as server:
        assert asyncio.run(complete(may_speculate=True)).repeated_share < 0.05
        assert model.source.stats.num_accepted_tokens < 3
        asyncio.run(complete(may_speculate=False))
        assert model.source.stats.num_accepted_tokens > 30


def test_repeated_text_is_measured():
    assert repeated_share("") == repeated_share("The mill grinds slowly, but it grinds fine.") == 0
    assert repeated_share("again and " * 50) > 0.95


def test_a_url(server):
    flags = ["--workload", "poisson", "--rate", 50, "--arrivals", 2]
    result = bench(f"{server.url}/v1/", *flags)
    assert "poisson 50.00/s" in result.stdout and "Memory" not in result.stdout
    result = bench(server.url, "--served-model-name", "other")
    assert result.stderr.startswith("error: The server answered 404")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Cannot list the models"),
        (["--quantization", "int8"], "--quantization cannot change a running server"),
        (["--plot", "out.txt"], ".svg"),
        (["--json", "absent/out.json"], "no folder"),
        (["--rate", 0], "above 0"),
    ],
)
def test_what_cannot_be_measured_is_said_at_once(flags, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = bench(f"http://127.0.0.1:{closed.getsockname()[1]}", *flags)
    assert result.stderr.startswith("error: ") and message in result.stderr
