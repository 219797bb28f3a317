import asyncio
import fcntl
import json
import os
import shutil
import subprocess
import time

import httpx2
import pytest
from typer.testing import CliRunner

from tests.support.checkpoints import copy_with
from tests.support.servers import COMMAND, DEADLINE_S, serve_in_thread
from tokenmill.cli.batch.fingerprint import fingerprint
from tokenmill.cli.batch.lines import MAX_LINE_CHARACTERS, Line
from tokenmill.cli.batch.rows import Row, answer
from tokenmill.cli.batch.window import answer_in_order
from tokenmill.cli.main import app
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load


def line(number, **body):
    body = {"prompt": [5 + number % 200], "max_tokens": 3, "seed": number} | body
    return json.dumps(
        {"custom_id": f"é{number}", "method": "POST", "url": "/v1/completions", "body": body},
        ensure_ascii=False,
    )


@pytest.fixture
def batch(tiny, tmp_path):
    class Batch:
        model = str(tiny("llama"))
        input, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        arguments = ("batch", str(input), "-o", str(output), "--threads", "1")

        def write(self, lines):
            self.input.write_text("\n".join(lines) + "\n")

        def run(self, *flags):
            return CliRunner().invoke(app, [*self.arguments, "--model", self.model, *flags])

        def rows(self):
            return [json.loads(row) for row in self.output.read_bytes().splitlines()]

        def answers(self):
            bodies = [(row["custom_id"], row["response"]["body"]) for row in self.rows()]
            return [(name, body["choices"]) for name, body in bodies]

    return Batch()


def test_rows_are_what_the_server_answers_in_the_order_of_the_lines(batch):
    lines = [line(i, model=batch.model, logprobs=1, max_tokens=20 - i) for i in range(12)]
    batch.write(lines)
    result = CliRunner().invoke(app, [*batch.arguments, "--max-num-seqs", "2"])  # with no --model
    assert result.exit_code == 0 and ": 12. Errors among them: 0." in result.stdout
    with serve_in_thread(load(ModelConfig(model=batch.model, threads=1)).model) as server:
        expected = [server.complete(**json.loads(text)["body"])["choices"] for text in lines]
    assert batch.answers() == [(f"é{i}", choices) for i, choices in enumerate(expected)]
    assert {(row["response"]["status_code"], row["error"]) for row in batch.rows()} == {(200, None)}


def test_a_bad_line_gets_an_error_row_and_the_rest_go_on(batch):
    cases = [
        (b'{"custom_id": "a", ', None, "not valid JSON"),
        (b'{"custom_id": "\xe9"}', None, "UTF-8"),
        (b"[]", None, "one JSON object"),
        (b"x" * MAX_LINE_CHARACTERS + line(0).encode(), None, "characters long"),
        (b'{"url": "/v1/completions", "body": {}}', None, "custom_id"),
        (b'{"custom_id": 7, "url": "/health", "body": {}}', 7, "url"),
        (line(1, stream=True).encode(), "é1", "cannot stream"),
        (line(2, top_p=7).encode(), "é2", "top_p must be"),
        (line(3, model="other").encode(), "é3", "not served"),
    ]
    batch.input.write_bytes(b"\n".join([b"", *(case[0] for case in cases), line(4).encode()]))
    assert "Errors among them: 9." in batch.run().stdout
    *failures, success = batch.rows()
    for number, (row, (_, custom_id, cause)) in enumerate(zip(failures, cases, strict=True), 2):
        message = row["error"]["message"]
        assert row["custom_id"] == custom_id
        assert message.startswith(f"Line {number}: ") and cause in message
    assert [row["response"]["status_code"] for row in (*failures[-2:], success)] == [400, 404, 200]
    assert "Errors among them: 9." in batch.run().stdout


def test_a_run_fails_if_no_line_succeeds(batch):
    for lines, cause in [([" "], "is empty"), (["{"], "No request succeeded")]:
        batch.write(lines)
        result = batch.run()
        assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n\n"])
def test_line_ends_and_a_byte_order_mark_change_nothing(batch, ending):
    batch.write(map(line, range(3)))
    batch.run()
    written = batch.output.read_bytes()
    batch.input.write_bytes(ending.join(map(line, range(3))).encode("utf-8-sig"))
    assert batch.run().exit_code == 0 and batch.output.read_bytes() == written


def test_a_run_resumes_from_any_cut(batch):
    batch.write([line(0), line(0), line(1), line(2)])
    batch.run()
    written, answers = batch.output.read_bytes(), batch.answers()
    first_row = written[: written.index(b"\n") + 1]
    for size in (3, len(first_row) - 1, len(first_row), len(first_row) + 60, len(written) - 1):
        batch.output.write_bytes(written[:size])
        assert batch.run().exit_code == 0 and batch.answers() == answers
        assert batch.output.read_bytes().startswith(first_row) == (size >= len(first_row))


def test_a_killed_run_resumes(batch):
    batch.write(line(i, max_tokens=20, ignore_eos=True) for i in range(60))
    command = [*COMMAND, *batch.arguments, "--model", batch.model, "--max-num-seqs", "1"]
    deadline = time.monotonic() + DEADLINE_S
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (batch.output.exists() and batch.output.stat().st_size):
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.002)
        process.kill()
    kept = batch.output.read_bytes().rpartition(b"\n")[0]
    assert batch.run().exit_code == 0 and batch.output.read_bytes().startswith(kept)
    assert [row["custom_id"] for row in batch.rows()] == [f"é{i}" for i in range(60)]


def test_an_output_that_is_not_this_inputs_is_never_changed(batch):
    def assert_refused(cause, *flags):
        before, result = batch.output.read_bytes(), batch.run(*flags)
        assert result.exit_code == 1 and cause in result.stderr
        assert batch.output.read_bytes() == before

    batch.write(map(line, range(3)))
    batch.run()
    assert_refused("Row 1 ", "--quantization", "int8")
    with batch.output.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert_refused("Another run")
    batch.write(map(line, [0, 5, 2]))
    assert_refused("does not answer line 2")
    batch.write(map(line, range(2)))
    assert_refused("past the end")
    batch.write(map(line, range(4)))  # lines may be added
    assert batch.run().exit_code == 0 and len(batch.rows()) == 4
    for foreign in (b"notes", b"\n", batch.input.read_bytes()):
        batch.output.write_bytes(foreign)
        assert_refused("Row 1 ")


def test_vllms_command_line(batch):
    batch.write([line(0, model="a")])
    flags = [
        "--model",
        batch.model,
        "--served-model-name",
        "a",
        "--enforce-eager",
        "--threads",
        "1",
    ]
    for command, input_flag, output_flag in [
        ("batch", "-i", "-o"),
        ("run-batch", "--input_file", "--output-file"),
    ]:
        files = [input_flag, str(batch.input), output_flag, str(batch.output)]
        result = CliRunner().invoke(app, [command, *files, *flags])
        assert ": 1. Errors among them: 0." in result.stdout
        batch.output.unlink()
    assert "Name one file" in CliRunner().invoke(app, ["batch", "-o", "out"]).stderr


def flip_a_bit(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def test_changed_weights_are_refused_and_a_new_copy_of_the_same_is_not(batch, tmp_path):
    original, folder = batch.model, tmp_path / "model"
    batch.model = str(shutil.copytree(original, folder))
    batch.write([line(0)])
    batch.run()
    written, weights = batch.output.read_bytes(), folder / "model.safetensors"
    batch.write([line(0), line(1)])
    for change in (
        lambda: flip_a_bit(weights, weights.stat().st_size - 2),
        lambda: copy_with(original, folder, rms_norm_eps=0.1),
    ):
        change()
        assert "Row 1 of" in (error := batch.run().stderr) and "another model" in error
        assert batch.output.read_bytes() == written
    shutil.copytree(original, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    assert batch.run().exit_code == 0 and batch.output.read_bytes().startswith(written)


def test_a_large_file_is_sampled_at_every_tensor(tiny, tmp_path):
    """The file is sparse. All of it would take an hour to read."""
    weights = shutil.copytree(tiny("llama"), tmp_path / "model") / "model.safetensors"
    start = 2**39 + 2**20
    header = json.dumps({"norm": {"data_offsets": [start, start + 2]}}).encode()
    weights.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(weights, 2**40)
    config = ModelConfig(model=str(weights.parent))
    before = fingerprint(config)
    flip_a_bit(weights, 8 + len(header) + start)
    assert fingerprint(config) != before


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_in_a_wide_encoding_does_not_block_its_correction(batch, encoding):
    batch.input.write_text(line(0), encoding)
    assert "Save it as UTF-8" in batch.run().stderr
    batch.write([line(0)])
    assert batch.run().exit_code == 0


def test_error_rows_at_the_end_give_way_to_corrected_lines(batch):
    batch.write(["{", "{", "{"])
    assert batch.run().exit_code == 1
    batch.write([line(0), "{", "{"])
    assert ": 3. Errors among them: 2." in batch.run().stdout
    first_row = batch.output.read_bytes().splitlines()[0]
    batch.write([line(0), line(1)])
    assert ": 2. Errors among them: 0." in batch.run().stdout
    assert batch.output.read_bytes().startswith(first_row)


def test_a_line_waits_while_the_server_is_full():
    statuses = [429, 429, 200]
    transport = httpx2.MockTransport(
        lambda request: httpx2.Response(statuses.pop(0), headers={"Retry-After": "0"}, json={})
    )
    client = httpx2.AsyncClient(transport=transport, base_url="http://localhost")
    row = asyncio.run(answer(Line(1, line(0).encode(), ""), "id", client))
    assert row.error is None and not statuses


def test_a_dead_engine_stops_the_run_without_error_rows(batch, monkeypatch):
    def load_dead(config):
        loaded = load(config)
        loaded.model.close()
        return loaded

    batch.write(map(line, range(3)))
    monkeypatch.setattr("tokenmill.cli.batch.run.load", load_dead)
    result = batch.run()
    assert result.exit_code == 1 and "Stopped at line 1" in result.stderr and not batch.rows()


def test_a_slow_line_holds_up_neither_the_others_nor_unbounded_memory():
    running, counts, started = set(), [], []

    async def answer(line):
        started.append(line.number)
        running.add(line.number)
        counts.append(len(running))
        for _ in range(2000 if line.number == 0 else 3):
            await asyncio.sleep(0)
        running.remove(line.number)
        return Row(b"%10000d" % line.number, None)

    async def run():
        lines = (Line(number, b"{}", "") for number in range(200))
        rows = answer_in_order(lines, answer, max_running=4, max_held_bytes=500_000)
        return [(int(row.content), len(started)) async for row in rows]

    numbers, nums_started = zip(*asyncio.run(run()), strict=True)
    assert numbers == tuple(range(200)) and max(counts) == 4
    assert 40 < nums_started[0] < 55
