"""The peers, each in several set-ups, of which the benchmark takes the fastest."""

import functools
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnxruntime
import openvino
import sentence_transformers
import tokenizers
import torch
import transformers
from numpy.typing import NDArray
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.common import fastest_torch_dtype
from benchmarks.retrieval.workloads import QUERY, Contender, Encode, Floats, Workload
from tokenmill.backends.cpu import _native

Batch = dict[str, NDArray[np.int64]]
Run = Callable[[Batch], Floats]

_BATCH_SIZES = 4, 16


def list_peers(workload: Workload, folder: Path, num_cores: int) -> Iterator[Contender]:
    """The first is the reference. `folder` has what `convert` wrote."""
    torch.set_num_threads(num_cores)
    for dtype in dict.fromkeys(["float32", fastest_torch_dtype()]):
        yield Contender("sentence-transformers", dtype, _torch_setups(workload, dtype))
    batcher = _Batcher(workload)
    for precision in ("float32", "int8"):
        start = functools.partial(_start_onnx, folder / f"{precision}.onnx")
        yield Contender("ONNX Runtime", precision, batcher.setups(start, num_cores))
    for precision, hint in (("float32", "f32"), ("bfloat16", "bf16"), ("int8", None)):
        file = folder / ("float32.xml" if hint else "int8.xml")
        start = functools.partial(_start_openvino, file, hint)
        yield Contender("OpenVINO", precision, batcher.setups(start, num_cores))


def convert(workload: Workload, folder: Path) -> None:
    if (folder / "int8.xml").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    batcher = _Batcher(workload)
    samples = [batcher.pad(batcher.tokenize([text])) for text in workload.calibration_texts]
    example = batcher.pad(batcher.tokenize(workload.calibration_texts[:2]))
    inputs, names = tuple(map(torch.from_numpy, example.values())), list(example)

    path, module = str(folder / "float32.onnx"), _Traced(workload, "eager").eval()
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(module, inputs, path, input_names=names, dynamic_axes=axes, dynamo=False)
    config = module.model.config
    optimized = optimize_model(path, "bert", config.num_attention_heads, config.hidden_size)
    optimized.save_model_to_file(path)
    options = {"DefaultTensorType": 1}  # float, for the outputs of the fused operators
    # Without VNNI its sums saturate, unless the weights have 7 bits.
    saturates = _native.usable_kernel_sets()[0] in ("avx2", "avx512")
    quantize_dynamic(
        path, folder / "int8.onnx", per_channel=True, reduce_range=saturates, extra_options=options
    )

    model = openvino.convert_model(_Traced(workload, None).eval(), example_input=inputs)
    openvino.save_model(model, folder / "float32.xml", compress_to_fp16=False)
    dataset, kind = nncf.Dataset([list(s.values()) for s in samples]), nncf.ModelType.TRANSFORMER
    quantized = nncf.quantize(model, dataset, model_type=kind, subset_size=len(samples))
    openvino.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)


class _Traced(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, workload: Workload, attention: str | None) -> None:
        super().__init__()
        name = "AutoModelForSequenceClassification" if workload.is_reranker else "AutoModel"
        kind: Any = getattr(transformers, name)
        self.model = kind.from_pretrained(workload.model, attn_implementation=attention)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, *types: torch.Tensor) -> Any:
        inputs = {"token_type_ids": types[0]} if types else {}
        return self.model(input_ids=ids, attention_mask=mask, **inputs)[0]


def _torch_setups(workload: Workload, dtype: str) -> list[Encode]:
    options: dict[str, Any] = {"device": "cpu", "model_kwargs": {"dtype": getattr(torch, dtype)}}
    if not workload.is_reranker:
        embedder = sentence_transformers.SentenceTransformer(workload.model, **options)
        return [functools.partial(embedder.encode, batch_size=size) for size in _BATCH_SIZES]
    reranker = sentence_transformers.CrossEncoder(workload.model, **options)

    def predict(batch_size: int, texts: Sequence[str]) -> Floats:
        return np.asarray(reranker.predict([(QUERY, t) for t in texts], batch_size=batch_size))

    return [functools.partial(predict, size) for size in _BATCH_SIZES]


def _start_onnx(file: Path, num_streams: int, num_cores: int) -> list[Run]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_cores // num_streams
    session = onnxruntime.InferenceSession(file, options)
    return [lambda batch: session.run(None, batch)[0]] * num_streams


def _start_openvino(file: Path, hint: str | None, num_streams: int, num_cores: int) -> list[Run]:
    options = {"NUM_STREAMS": num_streams, "INFERENCE_NUM_THREADS": num_cores}
    model = openvino.compile_model(
        file, "CPU", options | ({"INFERENCE_PRECISION_HINT": hint} if hint else {})
    )

    def run(request: Any, batch: Batch) -> Floats:
        return np.asarray(request.infer(list(batch.values()), share_outputs=True)[0])

    return [functools.partial(run, model.create_infer_request()) for _ in range(num_streams)]


class _Batcher:
    """Sorts the texts by their number of tokens, so that batches have little padding."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._tokenizer = tokenizers.Tokenizer.from_pretrained(workload.model)
        self._padding_id = (self._tokenizer.padding or {"pad_id": 0})["pad_id"]
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(workload.max_tokens)

    def setups(self, start: Callable[[int, int], list[Run]], num_cores: int) -> list[Encode]:
        """All the cores on one batch, or a batch on each."""
        started = [start(num_streams, num_cores) for num_streams in sorted({1, num_cores})]
        return [functools.partial(self._encode, runs, n) for runs in started for n in _BATCH_SIZES]

    def tokenize(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        inputs = [(QUERY, text) if self._workload.is_reranker else text for text in texts]
        return list(self._tokenizer.encode_batch_fast(inputs))

    def pad(self, encodings: Sequence[tokenizers.Encoding]) -> Batch:
        length = max(map(len, encodings))
        for encoding in encodings:
            encoding.pad(length, pad_id=self._padding_id)
        fields = ["ids", "attention_mask", *["type_ids"] * self._workload.is_reranker]
        return {name: np.array([getattr(each, name) for each in encodings]) for name in fields}

    def _encode(self, runs: list[Run], batch_size: int, texts: Sequence[str]) -> Floats:
        encodings, idle = self.tokenize(texts), queue.SimpleQueue[Run]()
        order = sorted(range(len(texts)), key=lambda index: -len(encodings[index]))
        for run in runs:
            idle.put(run)

        def compute(first: int) -> Floats:
            batch, run = self.pad([encodings[i] for i in order[first:][:batch_size]]), idle.get()
            rows = self._pool(run(batch), batch["attention_mask"])
            idle.put(run)
            return rows

        firsts = range(0, len(texts), batch_size)
        if len(runs) == 1:
            parts = list(map(compute, firsts))
        else:
            with ThreadPoolExecutor(len(runs)) as pool:
                parts = list(pool.map(compute, firsts))
        return np.asarray(np.concatenate(parts)[np.argsort(order)])

    def _pool(self, outputs: Floats, mask: NDArray[np.int64]) -> Floats:
        if self._workload.is_reranker:
            return outputs[:, 0].copy()
        sums = (mask[:, None].astype(np.float32) @ outputs)[:, 0]
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))
