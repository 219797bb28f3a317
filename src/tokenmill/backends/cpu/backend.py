"""Loads a model onto the CPU and runs its steps."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tokenmill.backends.base import (
    BackendConfig,
    BackendInfo,
    Floats,
    ForwardBatch,
    Masks,
    PackedBatch,
    PageContent,
    SamplingBatch,
    StepOutput,
)
from tokenmill.backends.compiler import compile_graphs
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import pack_adapter
from tokenmill.backends.cpu.ops import CpuOps
from tokenmill.backends.cpu.sampler import prepare_sampling
from tokenmill.backends.cpu_scheduler import CPU_SCHEDULER
from tokenmill.backends.formats import FormatPlan
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import available_memory_bytes, format_bytes, usable_cores
from tokenmill.models.adapters import LowRank

_BANDWIDTH_TEST_BYTES = 2**29  # past any cache that a few cores have to themselves


class CpuBackend:
    """A step takes every core, so nothing is gained by starting before the masks are known.

    `read` therefore runs the forward pass and the sampler, in one native call.
    """

    def __init__(self, config: BackendConfig) -> None:
        model, formats, settings = config.model, config.formats, config.settings
        self.kernel_set = _choose_kernel_set(settings.kernels)
        self.num_threads = settings.threads or usable_cores()
        self.weight_format = formats.weight_format
        graphs = compile_graphs(model, CpuOps, "cpu")
        _check_memory(formats)

        cache_format = _native.CacheFormat[formats.cache_dtype_name]
        self._program = _native.Program(self.kernel_set, self.num_threads, cache_format)
        self._sampler = _native.BatchSampler(
            self.kernel_set, self.num_threads, model.vocab_size, settings.max_sequences
        )
        self._share = CPU_SCHEDULER.join(self.num_threads)
        self._table_shape = settings.max_sequences, config.context
        ops, inputs = CpuOps(self._program, config), _native.Input.__members__
        self._graphs = {name: ops.end(graph.run(ops, **inputs)) for name, graph in graphs.items()}

        self._matrices, self._dtype_name = ops.packed, formats.dtype_name
        sizes = {matrix: packed.num_bytes for matrix, packed in ops.packed.items()}
        self.weight_bytes = sum(sizes.values())
        shares = model.shares_read_per_token()
        self.bytes_read_per_token = round(sum(size * shares[m] for m, size in sizes.items()))
        self.info = BackendInfo(
            page_tokens=_native.PAGE_TOKENS,
            page_bytes=self._program.page_bytes,
            state_pages=ops.states.num_pages(self._program.page_bytes),
            free_bytes=available_memory_bytes(),
        )

    def allocate_cache(self, num_pages: int) -> None:
        self._program.allocate_cache(num_pages, *self._table_shape)

    def pack_adapter(self, changes: Sequence[LowRank]) -> _native.Adapter:
        """On any thread."""
        return pack_adapter(changes, self._matrices, self._dtype_name)

    def forward(self, batch: ForwardBatch) -> None:
        self._batch = batch

    def sample(self, batch: SamplingBatch, masks: Masks | None) -> None:
        self._sampling = prepare_sampling(self._sampler, batch, masks)

    def read(self) -> StepOutput:
        batch, (sampling_arrays, output) = self._batch, self._sampling
        self._program.use_adapters(batch.adapters)
        if batch.hidden_rows is not None:
            self._program.use_hidden_rows(batch.hidden_rows)
        with CPU_SCHEDULER.turn(self._share):
            self._program.run(
                self._graphs[batch.graph],
                batch.token_ids,
                batch.row_starts,
                batch.first_positions,
                batch.slots,
                batch.page_writes,
                batch.page_copies,
                *batch.states,
                batch.images.rows.view("i4"),
                batch.images.features,
                self._sampler,
                *sampling_arrays,
            )
        return output

    def encode(self, graph: str, batch: PackedBatch) -> Floats:
        with CPU_SCHEDULER.turn(self._share):
            return self._program.encode(
                self._graphs[graph],
                batch.row_starts,
                batch.positions,
                batch.token_ids,
                batch.token_types,
                batch.rows,
                batch.segment_starts,
                batch.num_unpooled,
            ).copy()

    def read_page(self, page: int) -> PageContent:
        return self._program.page(page).copy()

    def write_page(self, page: int, content: PageContent) -> None:
        self._program.page(page)[:] = content

    def identify_build(self) -> list[str | Path]:
        return [self.kernel_set, Path(_native.__file__)]

    def on_failure(self, report: Callable[[str], None]) -> None:
        """It can fail only in a call."""

    def close(self) -> None:
        for name in ("_program", "_sampler", "_matrices", "_batch"):
            vars(self).pop(name, None)

    def measure_read_bandwidth(self) -> float:
        """Bytes per second, on as many threads as the model uses."""
        num_bytes = min(_BANDWIDTH_TEST_BYTES, available_memory_bytes() // 2)
        return _native.measure_read_bandwidth(self.kernel_set, self.num_threads, num_bytes)


def _check_memory(formats: FormatPlan) -> None:
    if formats.weight_bytes > (available := available_memory_bytes()):
        shrink = "" if formats.weight_format == "int4" else "use --quantization int8 or int4, "
        raise LoadError(
            f"The weights need {format_bytes(formats.weight_bytes)} of memory in "
            f"{formats.weight_format}, and {format_bytes(available)} is free. Free some, "
            f"{shrink}or choose a smaller model."
        )


def _choose_kernel_set(wanted: str | None) -> str:
    usable = _native.usable_kernel_sets()
    if wanted is not None and wanted not in usable:
        raise LoadError(f"--kernels {wanted} cannot run here. Choose one of: {', '.join(usable)}.")
    return wanted or usable[0]
