"""Runs in the peers' own environment: each line of input calls a method of one peer.

The peers run in this process, without HTTP, and the two llama.cpps without sampling. Both favour
them.
"""

import ctypes
import json
import os
import random
import re
import sys
import time
from importlib.metadata import version
from typing import Any

import numpy as np

Seconds = tuple[float, float]  # until the first token, and until the last


def fresh_ids(count: int) -> list[int]:
    return random.choices(range(400, 3000), k=count)


class LlamaCpp:
    _BATCH_TOKENS = 2048

    def __init__(self, path: str, num_threads: int) -> None:
        import llama_cpp

        self._api: Any = llama_cpp
        self._num_threads = num_threads
        # The engines together may nearly fill memory, and a mapped file would be dropped from it.
        self._model = llama_cpp.Llama(path, n_ctx=256, use_mmap=False, verbose=False)

    def describe(self) -> str:
        return f"llama-cpp-python {version('llama-cpp-python')}"

    def time(self, num_requests: int, num_prompt_tokens: int, num_output_tokens: int) -> Seconds:
        context = self._open_context(num_requests, num_prompt_tokens + num_output_tokens)
        prompts = [
            (request, position, token_id, position == num_prompt_tokens - 1)
            for request in range(num_requests)
            for position, token_id in enumerate(fresh_ids(num_prompt_tokens))
        ]
        start = time.perf_counter()
        for first in range(0, len(prompts), self._BATCH_TOKENS):
            self._decode(context, prompts[first : first + self._BATCH_TOKENS])
        first_s = time.perf_counter() - start
        for position in range(num_prompt_tokens, num_prompt_tokens + num_output_tokens - 1):
            step = enumerate(fresh_ids(num_requests))
            self._decode(context, [(request, position, id, True) for request, id in step])
        last_s = time.perf_counter() - start
        self._api.llama_free(context)
        return first_s, last_s

    def score(self, token_ids: list[int]) -> list[float]:
        context = self._open_context(1, len(token_ids))
        self._decode(context, [(0, position, id, True) for position, id in enumerate(token_ids)])
        shape = (len(token_ids), self._model.n_vocab())
        logits = np.ctypeslib.as_array(self._api.llama_get_logits(context), shape)
        scores = [
            float(row[next_id] - row.max() - np.log(np.exp(row - row.max()).sum()))
            for row, next_id in zip(logits, token_ids[1:], strict=False)
        ]
        self._api.llama_free(context)
        return scores

    def _open_context(self, num_sequences: int, num_tokens: int) -> Any:
        params = self._context_params(num_sequences, num_tokens)
        params.flash_attn_type = self._api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        return self._api.llama_init_from_model(self._model.model, params)

    def _context_params(self, num_sequences: int, num_tokens: int) -> Any:
        params = self._api.llama_context_default_params()
        params.n_seq_max = num_sequences
        params.n_ctx = num_sequences * -(-num_tokens // 256) * 256
        params.n_batch = self._BATCH_TOKENS
        params.n_threads = params.n_threads_batch = self._num_threads
        return params

    def _decode(self, context: Any, rows: list[tuple[int, int, int, bool]]) -> None:
        batch = self._api.llama_batch_init(len(rows), 0, 1)
        batch.n_tokens = len(rows)
        for i, (sequence, position, token_id, wants_logits) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token_id, position, wants_logits
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        if status := self._api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self._api.llama_batch_free(batch)


class IkLlamaCpp(LlamaCpp):
    """A fork with other CPU kernels, and much the same C API."""

    def __init__(self, path: str, num_threads: int) -> None:
        # Where the Makefile has built it.
        os.environ["IK_LLAMA_CPP_LIB_PATH"] = f"{sys.prefix}/ik/vendor/ik_llama.cpp/src/libllama.so"
        from ik_llama_cpp import _ctypes_api

        self._api, self._num_threads = _ctypes_api, num_threads
        self._api.llama_backend_init()
        params = self._api.llama_model_default_params()
        params.repack_tensors, params.use_mmap = True, False  # its fastest layout
        self._model = self._api.llama_model_load_from_file(path.encode(), params)

    def describe(self) -> str:
        print_features = self._api._lib.llama_print_system_info
        print_features.restype = ctypes.c_char_p
        features = dict(re.findall(r"(\w+) = (\d)", print_features().decode()))
        widest = next(name for name in ("AVX512", "AVX2", "NEON") if features[name] == "1")
        return f"ik-llama-cpp-python {version('ik-llama-cpp-python')}, compiled with {widest}"

    def _open_context(self, num_sequences: int, num_tokens: int) -> Any:
        params = self._context_params(num_sequences, num_tokens)
        params.flash_attn = num_sequences == 1  # with several, it fails an assertion
        return self._api.llama_init_from_model(self._model, params)


class OpenVino:
    def __init__(self, path: str, num_threads: int) -> None:
        import openvino
        import openvino_genai

        self._tensor, self._api = openvino.Tensor, openvino_genai
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size = 2  # GB
        scheduler.max_num_batched_tokens = 512
        scheduler.enable_prefix_caching = False
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            path, scheduler, "CPU", {"INFERENCE_NUM_THREADS": num_threads}
        )

    def describe(self) -> str:
        return f"openvino-genai {version('openvino-genai')}"

    def time(self, num_requests: int, num_prompt_tokens: int, num_output_tokens: int) -> Seconds:
        config = self._api.GenerationConfig()
        config.max_new_tokens, config.ignore_eos, config.do_sample = num_output_tokens, True, False
        start, first_s = time.perf_counter(), 0.0
        handles = [
            self._pipeline.add_request(
                i, self._tensor(np.array([fresh_ids(num_prompt_tokens)])), config
            )
            for i in range(num_requests)
        ]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            if not first_s and handles[0].can_read():
                first_s = time.perf_counter() - start
        last_s = time.perf_counter() - start
        if any(len(h.read_all()[0].generated_ids) != num_output_tokens for h in handles):
            raise RuntimeError("OpenVINO made another number of tokens than was asked for")
        return first_s, last_s


_PEERS: dict[str, type[LlamaCpp | OpenVino]] = {
    "llama.cpp": LlamaCpp,
    "ik_llama.cpp": IkLlamaCpp,
    "OpenVINO GenAI": OpenVino,
}


def main(name: str, path: str, num_threads: str) -> None:
    peer = _PEERS[name](path, int(num_threads))
    peer.time(1, 64, 8)  # warms up
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print("answer", json.dumps(getattr(peer, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
