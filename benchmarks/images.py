"""Time to the first token for a photo, beside transformers and llama.cpp; and streams beside it.

llama.cpp takes part if `llama-server` is on the PATH.
"""

import argparse
import base64
import contextlib
import functools
import io
import itertools
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
import PIL.Image
from matplotlib import cbook

from benchmarks.common import (
    ROOT,
    describe_machine,
    fastest_torch_dtype,
    median_and_range,
    model_folder,
    table,
    write_section,
)
from benchmarks.servers import serving
from tokenmill.core.resources import usable_cores

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "What does this picture show?", "Which colours stand out most?"
_TIMEOUT_S = 600

Ask = Callable[[bytes, str], object]  # returns at the first token


def make_photo(number: int, size: tuple[int, int] = (2016, 1512)) -> bytes:
    """Each number gives another part of a portrait, so that no cache knows it."""
    with PIL.Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as portrait:  # type: ignore[call-overload,unused-ignore]
        photo = portrait.resize(size, box=(0, 4 * number, 512, 4 * number + 384))
    photo.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def ask_server(address: str, photo: bytes, question: str) -> None:
    url = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    route = f"http://{address}/v1/chat/completions"
    httpx2.post(route, json=body, timeout=_TIMEOUT_S).raise_for_status()


def load_transformers() -> Ask:
    import torch
    import transformers

    torch.set_num_threads(usable_cores())
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        MODEL, dtype=fastest_torch_dtype()
    )

    def ask(photo: bytes, question: str) -> Any:
        chat = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        ]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(
            text=text, images=[PIL.Image.open(io.BytesIO(photo))], return_tensors="pt"
        )
        return model.generate(**inputs, max_new_tokens=1, do_sample=False)

    return ask


@contextlib.contextmanager
def llama_server() -> Iterator[Ask]:
    folder = ROOT / "build/gguf/SmolVLM-256M-Instruct"
    if not folder.exists():
        convert = [sys.executable, "-m", "tests.support.mmproj", model_folder(MODEL), folder]
        subprocess.run(list(map(str, convert)), check=True)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = ["llama-server", "-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf"]
    command += ["--port", str(port), "--threads", str(usable_cores()), "--log-disable"]
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            while process.poll() is None and not _is_up(port):
                time.sleep(0.1)
            yield functools.partial(ask_server, f"127.0.0.1:{port}")
        finally:
            process.terminate()


def _is_up(port: int) -> bool:
    with contextlib.suppress(httpx2.TransportError):
        return httpx2.get(f"http://127.0.0.1:{port}/health").is_success
    return False


def time_s(ask: Ask, photo: bytes, question: str) -> float:
    start = time.perf_counter()
    ask(photo, question)
    return time.perf_counter() - start


def stream_gaps_s(address: str, photo: bytes) -> list[float]:
    """Between the tokens of a stream, while a photo is read beside it."""
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True, "seed": 0}
    with (
        httpx2.stream("POST", f"http://{address}/v1/completions", json=body) as response,
        ThreadPoolExecutor(1) as pool,
    ):
        asking = pool.submit(ask_server, address, photo, QUESTIONS[0])
        lines = itertools.takewhile(lambda _: not asking.done(), response.iter_lines())
        times = [time.perf_counter() for line in lines if line]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    num_rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(serving(MODEL)).address
        in_int8 = stack.enter_context(serving(MODEL, "--quantization", "int8")).address
        asks: dict[str, Ask] = {
            "Tokenmill, bfloat16": functools.partial(ask_server, address),
            "Tokenmill, int8": functools.partial(ask_server, in_int8),
            f"transformers, {fastest_torch_dtype()}": load_transformers(),
        }
        if shutil.which("llama-server"):
            asks["llama.cpp, F16"] = stack.enter_context(llama_server())
        for ask in asks.values():
            ask(make_photo(0, (512, 32)), QUESTIONS[0])
        times: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in asks}
        for photo, name in itertools.product(map(make_photo, range(num_rounds)), asks):
            # transformers keeps nothing from one call to the next.
            questions = QUESTIONS[:1] if name.startswith("transformers") else QUESTIONS
            for own, question in zip(times[name], questions, strict=False):
                own.append(time_s(asks[name], photo, question))
        gaps_s = stream_gaps_s(address, make_photo(num_rounds))
    rows = [
        (name, *(median_and_range(each, ".2f") if each else "" for each in own))
        for name, own in times.items()
    ]
    write_section(
        "images",
        table(["Seconds to the first token", "A new photo", "A second question"], rows),
        f"Median of {num_rounds} runs on {describe_machine()}. While a photo was read, a stream "
        f"beside it waited {1000 * statistics.mean(gaps_s):.0f} ms for a token on average, and "
        f"{1000 * max(gaps_s):.0f} ms at most.",
    )


if __name__ == "__main__":
    main()
