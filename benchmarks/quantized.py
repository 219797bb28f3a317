"""Solo decode from each stored format, against our own format of the same width.

The safetensors formats have random weights, which take the same time as real ones.
"""

from typing import Any

from benchmarks.common import (
    MODEL,
    describe_machine,
    gguf_file,
    median_and_range,
    table,
    write_section,
)
from benchmarks.gguf import measure_ours
from tokenmill.cli.bench.local import serve_locally
from tokenmill.cli.bench.workloads import SOLO
from tokenmill.core.config import ModelConfig, Quantization

_NUM_ROUNDS = 3


def stored_as(method: str, **settings: Any) -> ModelConfig:
    overrides = {"quantization_config": {"quant_method": method, **settings}}
    return ModelConfig(model=MODEL, load_format="dummy", hf_overrides=overrides, speculation="off")


def list_formats(own: Quantization) -> dict[str, ModelConfig]:
    def compressed(**weights: Any) -> ModelConfig:
        return stored_as("compressed-tensors", config_groups={"all": {"weights": weights}})

    def gguf(format: str) -> ModelConfig:
        return ModelConfig(model=str(gguf_file(MODEL, format)), speculation="off")

    if own == "int8":
        return {
            "Q8_0": gguf("Q8_0"),
            "int8 by channel": compressed(num_bits=8),
            "FP8 by channel": compressed(num_bits=8, type="float"),
            "FP8 by block": stored_as("fp8", weight_block_size=[128, 128]),
        }
    return {
        "Q4_0": gguf("Q4_0"),
        "int4 by 32": compressed(num_bits=4, group_size=32),
        "AWQ": stored_as("awq", group_size=64),
        "GPTQ with activation order": stored_as("gptq", bits=4, desc_act=True),
        "NVFP4": stored_as("modelopt", quant_algo="NVFP4"),
        "MXFP4": compressed(num_bits=4, type="float", group_size=32),
    }


def compare(own: Quantization) -> list[list[str]]:
    rows = []
    with serve_locally(ModelConfig(model=MODEL, quantization=own, speculation="off")) as ours:
        for name, config in list_formats(own).items():
            with serve_locally(config) as stored:
                rounds = [
                    (measure_ours(stored, SOLO), measure_ours(ours, SOLO))
                    for _ in range(_NUM_ROUNDS)
                ]
            size = stored.description.bytes_read_per_token / ours.description.bytes_read_per_token
            rate = median_and_range([rate for rate, _ in rounds], ".0f")
            rows.append(
                [
                    name,
                    own,
                    f"{size:.0%}",
                    rate,
                    median_and_range([a / b for a, b in rounds], ".0%"),
                ]
            )
    return rows


if __name__ == "__main__":
    write_section(
        "quantized",
        table(
            ["Stored as", "Against", "Bytes", "Tokens/s", "Speed"],
            compare("int8") + compare("int4"),
        ),
        f"Median and range of {_NUM_ROUNDS} runs on {describe_machine()}.",
    )
