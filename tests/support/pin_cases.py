"""Writes the checkpoints that `benchmarks.pins` runs, and lists the cases in cases.json."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

from tests.support.checkpoints import GPT2, SMOLLM, make_tiny, save_tiny
from tests.support.gguf_files import write_gguf
from tests.support.original_layouts import LAYOUTS
from tests.support.tiny_configs import TINY

FORMATS = {
    "stored": {},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
# Rows of whole GGUF blocks.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}


def random_k_blocks(kind):
    """The gguf package cannot quantize to these types, so the codes are random."""
    generator, (_, block_bytes) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (4000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.mean(gguf.dequantize(blocks, kind) ** 2, axis=1))
        usual = blocks[np.argsort(np.abs(np.log(sizes / 0.04)))[:20]]
    return lambda name, weight: (kind.name, generator.choice(usual, weight.shape[:-1]))


def write_cases(root):
    cases = {}
    for name in [*TINY, *LAYOUTS]:
        save_tiny(name, root / name)
        cases |= {f"{name} {key}": (str(root / name), own) for key, own in FORMATS.items()}
    stores = {kind: lambda name, weight, kind=kind: kind for kind in ("F16", "Q8_0", "Q4_0")}
    stores |= {kind: random_k_blocks(gguf.GGMLQuantizationType[kind]) for kind in ("Q4_K", "Q6_K")}
    for name in ("llama", "mixtral", "gemma3_text"):
        make_tiny(name, **WIDE).save_pretrained(folder := root / f"wide-{name}")
        for kind, store in stores.items():
            path = write_gguf(folder, folder / f"{kind}.gguf", store)
            cases[f"{name} GGUF {kind}"] = str(path), {}
    cases |= {f"SmolLM2 {key}": (SMOLLM, FORMATS[key]) for key in ("stored", "int8", "int4")}
    cases["GPT-2 stored"] = GPT2, {}
    (root / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    write_cases(Path(sys.argv[1]))
