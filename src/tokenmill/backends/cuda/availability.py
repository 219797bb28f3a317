"""Whether this machine can run the backend. Imports torch only when asked to check."""

import importlib.util
import logging
from pathlib import Path

from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError

logger = logging.getLogger(__name__)

_DRIVER_DEVICE = Path("/dev/nvidiactl")
_OLDEST_CAPABILITY = (8, 0)


def mention_unused_gpu() -> None:
    """For `--device auto`, which stays on the CPU until the backend has run on a GPU."""
    if _DRIVER_DEVICE.exists():
        logger.warning(
            "This machine has an NVIDIA GPU, but the model runs on the CPU: the CUDA backend has "
            "never run on a GPU, so --device auto leaves it alone. Try it with --device cuda."
        )


def free_gpu_bytes(config: ModelConfig) -> int:
    """What a model may take of all its GPUs together, under --gpu-memory-utilization."""
    check_gpus(config.tensor_parallel_size)
    from tokenmill.backends.cuda.device import open_device

    memories = (open_device(index).memory_bytes() for index in range(config.tensor_parallel_size))
    return sum(min(free, int(config.gpu_memory_utilization * total)) for free, total in memories)


def check_gpus(num_gpus: int) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        raise LoadError('--device cuda needs torch and Triton: pip install ".[cuda]".')
    import torch

    from tokenmill.backends.cuda.kernels.common import IS_INTERPRETED

    if IS_INTERPRETED:
        logger.warning("TRITON_INTERPRET is set, so the CPU imitates the GPU, very slowly.")
        return
    if torch.version.cuda is None:
        raise LoadError(
            f"torch {torch.__version__} was built without CUDA. Install a build that has it, or "
            "use --device cpu."
        )
    if not torch.cuda.is_available():
        raise LoadError(
            f"torch finds no GPU. Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a driver "
            f"for CUDA {torch.version.cuda}, or use --device cpu."
        )
    if (num_visible := torch.cuda.device_count()) < num_gpus:
        raise LoadError(
            f"--tensor-parallel-size is {num_gpus}, but the number of visible GPUs is "
            f"{num_visible}. Lower it, or check CUDA_VISIBLE_DEVICES."
        )
    for index in range(num_gpus):
        if torch.cuda.get_device_capability(index) < _OLDEST_CAPABILITY:
            raise LoadError(
                f"GPU {index}, {torch.cuda.get_device_name(index)}, is older than Ampere (compute "
                "capability 8.0). Choose another with CUDA_VISIBLE_DEVICES, or use --device cpu."
            )
