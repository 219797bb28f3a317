"""The modules of sentence-transformers that a GGUF file stands for."""

from collections.abc import Mapping
from typing import Any

import gguf

from tokenmill.checkpoints.gguf.header import StoredTensor
from tokenmill.checkpoints.gguf.metadata import Metadata

_MODES = {
    gguf.PoolingType.MEAN: "mean",
    gguf.PoolingType.CLS: "cls",
    gguf.PoolingType.LAST: "lasttoken",
}


def list_modules(
    metadata: Metadata, tensors: Mapping[str, StoredTensor], is_causal: bool
) -> dict[str, dict[str, Any]]:
    """Their configs, by folder. As in llama.cpp and Ollama, vectors are normalized."""
    code = metadata.get("pooling_type", int, gguf.PoolingType.NONE)
    mode = next((name for kind, name in _MODES.items() if kind == code), None)
    if "cls.output.weight" in tensors or (mode is None and is_causal):
        return {}
    dense = {
        f"{number}_Dense": {
            "out_features": tensors[f"dense_{number}.weight"].shape[0],
            "bias": f"dense_{number}.bias" in tensors,
            "activation_function": "Identity",
        }
        for number in (2, 3)
        if f"dense_{number}.weight" in tensors
    }
    return {"1_Pooling": {"pooling_mode": mode or "mean"}, **dense, "4_Normalize": {}}
