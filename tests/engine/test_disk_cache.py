import os
import queue
import random
import shutil
import stat
import threading

import numpy as np
import pytest

from tests.support.scoring import random_ids
from tests.support.scripted_backend import ScriptedBackend, next_token
from tokenmill import LLM, LoadError, SamplingParams
from tokenmill.core.config import ModelConfig
from tokenmill.core.jobs import Generated, Job, Prefilled, Sampling
from tokenmill.engine.cache import disk
from tokenmill.engine.cache.disk import DiskStorage
from tokenmill.engine.cache.page_files import PageFiles, open_folder
from tokenmill.engine.engine import Engine

PROMPT = random_ids(600)
PARAMS = SamplingParams(max_tokens=40, seed=1, logprobs=2, ignore_eos=True)


@pytest.fixture
def run(tiny, tmp_path):
    """One request, in an engine of its own. Returns its cached tokens and its outputs."""

    def run(prompt=PROMPT, model="llama", **settings):
        settings = {"prefix_cache_dir": tmp_path, "max_model_len": 700, "threads": 1} | settings
        with LLM(tiny(model) if isinstance(model, str) else model, **settings) as llm:
            (result,) = llm.generate([prompt], PARAMS)
        return result.num_cached_tokens, result.outputs

    return run


def files_in(folder):
    """Oldest first."""
    return sorted(folder.glob("*/*"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("model", ["llama", "gemma3_text", "qwen3_next"])
def test_a_prompt_and_its_reply_outlast_the_engine_with_the_same_bits(run, tiny, model):
    num_cached, cold = run(model=model)
    assert num_cached == 0
    next_turn = [*PROMPT, *cold[0].token_ids, 5, 6]
    with LLM(tiny(model), max_model_len=700, threads=1) as llm:
        _, *from_memory = (llm.generate([own], PARAMS)[0] for own in (PROMPT, PROMPT, next_turn))
    for prompt, expected in zip((PROMPT, next_turn), from_memory, strict=True):
        num_cached, warm = run(prompt, model, max_num_batched_tokens=50)
        assert warm == expected.outputs
        assert num_cached == expected.num_cached_tokens >= len(prompt) - 96


@pytest.mark.parametrize(
    "change",
    [
        {"quantization": "int8"},
        {"dtype": "float16"},
        {"kernels": "portable"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"load_format": "dummy"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_changes_the_bits_is_a_miss(run, change):
    run(kernels="emulated")
    assert run(**{"kernels": "emulated"} | change)[0] == 0


def test_weights_rewritten_in_place_are_a_miss(run, tiny, tmp_path_factory):
    model = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("own") / "model")
    run(model=model)
    weights = model / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(model=model)[0] == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[:100] + bytes([own[100] ^ 1]) + own[101:],
        lambda own, other: own[:-1],
        lambda own, other: b"",
        lambda own, other: other,
        lambda own, other: own.replace(b"page 1", b"page 2"),
    ],
    ids=["bit", "short", "empty", "foreign", "version"],
)
def test_a_damaged_page_ends_the_hit_and_is_written_again(run, tmp_path, damage):
    _, cold = run()
    *_, tenth, ninth = files_in(tmp_path)[:-8]
    tenth.write_bytes(damage(tenth.read_bytes(), ninth.read_bytes()))
    assert run() == (9 * 16, cold)
    assert run() == (592, cold)


@pytest.mark.parametrize("model", ["llama", "gemma3_text", "qwen3_next"])
def test_one_request_replaces_many_damaged_pages(run, tmp_path, model):
    """As after a loss of power. What comes before them is still used."""
    _, cold = run(model=model)
    files = files_in(tmp_path)
    for path in files[: len(files) // 5]:
        path.write_bytes(b"")
    (before_damage, first), (after_repair, second) = run(model=model), run(model=model)
    assert 0 < before_damage < len(PROMPT) - 64 < after_repair and first == second == cold


def test_files_are_private_and_the_oldest_ends_make_room(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run()
    files = files_in(tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE(files[0].parent.stat().st_mode) == 0o700
    limit = 60 * files[0].stat().st_size
    other = random_ids(600, seed=1)
    run(other, prefix_cache_size=limit)
    assert sum(path.stat().st_size for path in files_in(tmp_path)) <= limit
    assert run(other)[0] == 592 and 15 * 16 <= run()[0] <= 21 * 16
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_short_prompts_are_not_written(run, tmp_path):
    run(PROMPT[:100])
    assert not files_in(tmp_path)


def test_a_full_disk_fails_no_request(run, monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.replace", refuse)
    assert run() == run() and not files_in(tmp_path)


def test_a_folder_that_cannot_be_used_is_refused(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LoadError, match=r"Not a directory\. Choose another --prefix-cache-dir"):
        run(prefix_cache_dir=tmp_path / "file")
    with pytest.raises(LoadError, match="needs --enable-prefix-caching"):
        run(enable_prefix_caching=False)


class StoredBackend(ScriptedBackend):
    """A page's bytes are its place in a list that all backends share."""

    contents = []  # noqa: RUF012

    def read_page(self, page):
        self.contents.append(list(self.pages[page]))
        return np.array([len(self.contents) - 1], np.int64).view(np.uint8)

    def write_page(self, page, content):
        self.pages[page] = list(self.contents[content.view(np.int64)[0]])


def start(folder, *sizes):
    backend, files = StoredBackend(*sizes), PageFiles(open_folder(folder), 10**6, b"", 8)
    config = ModelConfig(model="", max_num_seqs=4, max_num_batched_tokens=16)
    return Engine(
        backend, config, backend.capacity, 1000, storage=DiskStorage(files, backend)
    ), files


def submit(engine, prompt_ids, num_choices=1):
    inbox = queue.SimpleQueue()
    job = Job(
        prompt_ids=prompt_ids,
        sampling=Sampling(seed=0),
        max_tokens=6,
        generated_ids=[()] * num_choices,
    )
    return engine.submit(job, inbox.put), inbox


def finish(inbox, prompt_ids, num_choices=1):
    """Checks every token, and returns how many of the prompt's were cached."""
    prefilled, texts = inbox.get(timeout=60), [list(prompt_ids) for _ in range(num_choices)]
    assert isinstance(prefilled, Prefilled), prefilled
    while any(len(text) < len(prompt_ids) + 6 for text in texts):
        update = inbox.get(timeout=60)
        assert isinstance(update, Generated), update
        for token_id in update.token_ids:
            assert token_id == next_token(texts[update.choice], update.choice)
            texts[update.choice].append(token_id)
    return prefilled.num_cached_tokens


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("windows", [(None,), (None, 6)])
def test_random_jobs_in_a_tight_pool_get_the_right_pages(tmp_path, monkeypatch, windows, overlaps):
    monkeypatch.setattr(disk, "MIN_TOKENS", 8)
    monkeypatch.setattr(disk, "_BATCH_BYTES", 3 * 8)
    rng, num_cached = random.Random(0), []
    texts = [rng.choices(range(7), k=60) for _ in range(6)]
    for num_jobs in (0, 40, 40):
        engine, _ = start(tmp_path, 40, windows, overlaps)
        first = texts[0][:50]
        num_cached.append(finish(submit(engine, first)[1], first))
        jobs = [
            (text[: rng.randint(2, 60)], rng.randint(1, 3))
            for text in rng.choices(texts, k=num_jobs)
        ]
        running = [submit(engine, *job) for job in jobs]
        for handle, _ in running[::4]:
            handle.cancel()
        for index, (job, (_, inbox)) in enumerate(zip(jobs, running, strict=True)):
            if index % 4:
                finish(inbox, *job)
        engine.close()
    assert num_cached == [0, 48, 48]


def test_a_slow_disk_holds_up_no_other_request_and_not_closing(tmp_path):
    stored, other = random_ids(300), random_ids(300, seed=1)
    engine, _ = start(tmp_path, 400)
    finish(submit(engine, stored)[1], stored)
    engine.close()
    engine, files = start(tmp_path, 400)
    may_read = threading.Event()
    files.read = lambda *_: may_read.wait(60)
    _, waiting = submit(engine, stored)
    finish(submit(engine, other)[1], other)
    assert waiting.empty()
    engine.close()
    may_read.set()
    assert str(waiting.get(timeout=60)) == "The engine was closed."
