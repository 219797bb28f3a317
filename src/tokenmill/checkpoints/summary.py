"""What a list of models says of each. No weight is read for it."""

import hashlib
from dataclasses import dataclass

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.pooling import Task

_TYPE_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}  # GGUF's


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """The defaults stand for a model whose files are not on this machine."""

    digest: str  # 64 hexadecimal digits, which change with the files
    tasks: tuple[Task, ...] | None = None
    format: str = ""
    family: str = ""
    quantization: str = ""  # such as BF16 or Q4_K_M
    num_parameters: int = 0
    hidden_size: int = 0
    size_bytes: int = 0
    modified_at: float | None = None  # Unix time

    @property
    def parameter_size(self) -> str:
        for suffix, unit in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
            if self.num_parameters >= unit:
                return f"{self.num_parameters / unit:.1f}{suffix}"
        return ""


def summarize(checkpoint: Checkpoint) -> ModelSummary:
    config = checkpoint.read_config()
    text_config = config.get("text_config") or config
    counts = checkpoint.open_tensors("").count_weights()
    commonest = max(counts, key=counts.__getitem__, default="")
    stats = [(checkpoint.folder / name).stat() for name in checkpoint.list_shards()]
    format, quantization = checkpoint.storage()
    return ModelSummary(
        digest=checkpoint.digest(),
        format=format,
        family=str(config.get("model_type", "")),
        quantization=quantization or _TYPE_NAMES.get(commonest, commonest.upper()),
        num_parameters=sum(counts.values()),
        hidden_size=text_config.get("hidden_size") or text_config.get("n_embd") or 0,
        size_bytes=sum(stat.st_size for stat in stats),
        modified_at=max(stat.st_mtime for stat in stats),
    )


def summarize_absent(name: str) -> ModelSummary:
    return ModelSummary(digest=hashlib.sha256(name.encode(errors="replace")).hexdigest())
