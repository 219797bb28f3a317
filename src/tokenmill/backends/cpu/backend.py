"""Loads a decoder onto the CPU and runs its steps."""

import contextlib
import logging
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.base import Masks, Step, StepOutput
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.formats import WeightFormats
from tokenmill.backends.cpu.packing import Packer
from tokenmill.backends.cpu.recorder import Recorder
from tokenmill.backends.cpu_scheduler import CPU_SCHEDULER
from tokenmill.checkpoints.tensors import Tensors
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import available_memory_bytes, format_bytes, usable_cores
from tokenmill.models.decoder import forward
from tokenmill.models.spec import DecoderSpec
from tokenmill.models.weights import DecoderWeights

logger = logging.getLogger(__name__)

_BANDWIDTH_TEST_BYTES = 2**29  # past any cache that a few cores have to themselves
_AT_ONCE = contextlib.nullcontext()
_NO_MASKS = np.empty(0, np.uint32)


class CpuBackend:
    page_tokens = _native.PAGE_TOKENS

    def __init__(
        self, spec: DecoderSpec, weights: DecoderWeights, tensors: Tensors, config: ModelConfig
    ) -> None:
        self.kernel_set = _choose_kernel_set(config.kernels)
        self.num_threads = config.threads or usable_cores()
        self.num_pages = 0
        formats = WeightFormats(tensors, config)
        self.weight_format = formats.commonest(weights)
        self._check_memory(formats.total_bytes(weights))
        if cost := formats.describe_widening(weights):
            logger.warning(cost)

        self._program = _native.Program(
            self.kernel_set, self.num_threads, _native.Format[formats.dtype_name]
        )
        self._player = CPU_SCHEDULER.join(self.num_threads)
        packer = Packer(self._program, tensors, formats)
        forward(Recorder(self._program, tensors, packer), spec, weights)
        sizes = {matrix: packed.num_bytes for matrix, packed in packer.packed.items()}
        self.weight_bytes = sum(sizes.values())
        shares = weights.shares_read_per_token()
        self.bytes_read_per_token = round(sum(sizes[m] * share for m, share in shares.items()))

    @property
    def page_bytes(self) -> int:
        return self._program.page_bytes

    def allocate_pages(self, num_pages: int) -> None:
        self._program.allocate_cache(num_pages)
        self.num_pages = num_pages

    def launch(self, step: Step) -> "DeferredStep":
        return DeferredStep(self._program, step, CPU_SCHEDULER.turn(self._player))

    def close(self) -> None:
        """Frees the weights, the cache and the threads, whoever still refers to the backend."""
        vars(self).pop("_program", None)

    def measure_read_bandwidth(self) -> float:
        """Bytes per second, on as many threads as the model uses."""
        num_bytes = min(_BANDWIDTH_TEST_BYTES, available_memory_bytes() // 2)
        return _native.measure_read_bandwidth(self.kernel_set, self.num_threads, num_bytes)

    def _check_memory(self, needed: int) -> None:
        if needed > (available := available_memory_bytes()):
            shrink = "" if self.weight_format == "int4" else "use --quantization int8 or int4, "
            raise LoadError(
                f"The weights need {format_bytes(needed)} of memory in {self.weight_format}, and "
                f"{format_bytes(available)} is free. Free some, {shrink}or choose a smaller model."
            )


@dataclass(frozen=True, slots=True)
class DeferredStep:
    """A step takes every core, so nothing is gained by starting before the masks are known.

    Waiting for them lets the forward pass and the sampler run in one native call.
    """

    program: _native.Program
    step: Step
    turn: contextlib.AbstractContextManager[None] = _AT_ONCE

    def result(self, masks: Masks | None = None) -> StepOutput:
        step = self.step
        num_picks = len(step.picks)
        top_shape = (num_picks, max(step.picks["num_top"].tolist(), default=0))
        outputs = (
            np.empty(num_picks, np.int32),
            np.empty(num_picks, np.float32),
            np.zeros(num_picks, np.int32),
            np.zeros(top_shape, np.int32),
            np.zeros(top_shape, np.float32),
        )
        with self.turn:
            self.program.run(
                step.token_ids,
                step.row_starts,
                step.first_positions,
                step.page_starts,
                step.page_ids,
                step.page_copies,
                step.picks.view(np.uint64),
                step.history_ids,
                step.bias_ids,
                step.bias_values,
                _NO_MASKS if masks is None else masks,
                *outputs,
            )
        return StepOutput(*outputs)


def _choose_kernel_set(wanted: str | None) -> str:
    usable = _native.usable_kernel_sets()
    if wanted is not None and wanted not in usable:
        raise LoadError(f"--kernels {wanted} cannot run here. Choose one of: {', '.join(usable)}.")
    return wanted or usable[0]
