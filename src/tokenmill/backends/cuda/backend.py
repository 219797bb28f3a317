"""The backend for one GPU, in this process, or for several, in workers."""

from collections.abc import Callable
from typing import Any

from tokenmill.backends.base import ForwardBatch, Masks, SamplingBatch, StepOutput
from tokenmill.backends.cuda.device import open_device
from tokenmill.backends.cuda.kernels.attention import TILE_QUERIES
from tokenmill.backends.cuda.kernels.cache import PAGE_TOKENS
from tokenmill.backends.cuda.model_runner import MemoryProfile, ModelRunner, WorkerConfig
from tokenmill.backends.cuda.sharding import Rank, check_divisible
from tokenmill.backends.cuda.workers import Workers
from tokenmill.core.errors import EngineStoppedError, LoadError
from tokenmill.models.spec import DecoderSpec


class CudaBackend:
    page_tokens = PAGE_TOKENS

    def __init__(self, blueprint: WorkerConfig) -> None:
        num_gpus = self.num_threads = blueprint.config.tensor_parallel_size  # one drives each
        self.num_pages = 0
        _check_attention(blueprint.spec)
        check_divisible(blueprint.spec, num_gpus)
        self._runners = Workers(blueprint) if num_gpus > 1 else _OwnRunner(blueprint)
        try:
            footprints: list[MemoryProfile] = self._ask_while_loading("footprint")
        except BaseException:
            self.close()
            raise
        self.kernel_set = "Triton on " + " and ".join(own.gpu_name for own in footprints)
        self.weight_format = footprints[0].weight_format
        self.weight_bytes = sum(own.weight_bytes for own in footprints)
        self.bytes_read_per_token = sum(own.bytes_read_per_token for own in footprints)
        # These three are per GPU.
        self.page_bytes = footprints[0].page_bytes
        self.free_bytes = min(own.free_bytes for own in footprints)
        self.allowed_bytes = min(own.allowed_bytes for own in footprints)

    def allocate_pages(self, num_pages: int) -> None:
        self._ask_while_loading("allocate_pages", num_pages)
        self.num_pages = num_pages

    def forward(self, rows: ForwardBatch) -> None:
        self._runners.tell("forward", rows)

    def sample(self, picks: SamplingBatch, masks: Masks | None) -> None:
        """Every GPU makes the same picks, and so has the next step's tokens."""
        self._runners.tell("sample", picks, masks)

    def read(self) -> StepOutput:
        output: StepOutput = self._runners.ask("read")[0]
        return output

    def on_failure(self, report: Callable[[str], None]) -> None:
        self._runners.on_failure(report)

    def close(self) -> None:
        self._runners.close()

    def measure_read_bandwidth(self) -> float:
        """Bytes per second that the GPUs move in a copy, read plus written."""
        return float(sum(self._runners.ask("measure_copy_bandwidth")))

    def _ask_while_loading(self, method: str, *arguments: object) -> list[Any]:
        try:
            return self._runners.ask(method, *arguments)
        except EngineStoppedError as error:
            raise LoadError(f"{error} If it gave a reason, that is in the log above.") from None


class _OwnRunner:
    """As `Workers`, for a single GPU."""

    def __init__(self, blueprint: WorkerConfig) -> None:
        self._gpu = open_device(0)
        self._runner: ModelRunner | None = ModelRunner(self._gpu, Rank(), blueprint)

    def tell(self, method: str, *arguments: object) -> None:
        self.ask(method, *arguments)

    def ask(self, method: str, *arguments: object) -> list[Any]:
        return [getattr(self._runner, method)(*arguments)]

    def on_failure(self, report: Callable[[str], None]) -> None:
        """It can fail only in a call."""

    def close(self) -> None:
        """Frees the GPU's memory now, whoever still holds the backend."""
        if self._runner:
            self._runner.close()
        self._runner = None
        self._gpu.release_memory()


def _check_attention(spec: DecoderSpec) -> None:
    """The cache is one tensor, and a tile holds all the heads that share a KV head."""
    shapes = {(own.num_heads, own.num_kv_heads, own.head_size) for own in spec.attention}
    if len(shapes) > 1 or any(heads > TILE_QUERIES * kv_heads for heads, kv_heads, _ in shapes):
        raise LoadError(
            f"On a GPU, all layers must have the same heads, at most {TILE_QUERIES} to a KV head. "
            "Use --device cpu for this model."
        )
