"""Each stored format, as its makers' library writes and reads SmolLM2's first layers.

`make test-makers` installs those libraries and runs this.
"""

import copy
import os
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from tests.makers import writers
from tests.support.checkpoints import SMOLLM, real_folder
from tests.support.scoring import model_scores, score_errors
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.tensors import to_float32

pytestmark = [
    pytest.mark.skipif(os.environ.get("MAKERS") != "1", reason="run make test-makers"),
    pytest.mark.filterwarnings("ignore"),
]

TEXT = (
    "The mill stood by the river, where the water turned its wheel all year. Farmers brought "
    "their grain in the autumn, and the miller kept one sack in sixteen as his pay."
)
compressed, gptq = writers.write_compressed, writers.write_gptq
# The matrices have 576 columns, so groups and blocks of 128 end with a partial one.
CASES = {
    "compressed-w4a16": (partial(compressed, preset="W4A16", group_size=64), "int4-g64-float32"),
    "compressed-w4a16-zeros": (
        partial(compressed, preset="W4A16_ASYM", group_size=32),
        "int4-g32-float32-zeros",
    ),
    "compressed-w8a16": (
        partial(compressed, preset="W8A16", strategy="channel", group_size=None),
        "int8-row-float32",
    ),
    "compressed-w8a8": (partial(compressed, preset="W8A8"), "int8-row-float32"),
    "compressed-fp8-tensor": (partial(compressed, preset="FP8"), "fp8-row-float32"),
    "compressed-fp8-channel": (partial(compressed, preset="FP8_DYNAMIC"), "fp8-row-float32"),
    "compressed-fp8-block": (partial(compressed, preset="FP8_BLOCK"), "fp8-g128-float32"),
    "compressed-nvfp4": (partial(compressed, preset="NVFP4"), "nvfp4-g16-e4m3"),
    "compressed-mxfp4": (partial(compressed, preset="MXFP4A16"), "mxfp4-g32-e8m0"),
    "compressed-mxfp8": (partial(compressed, preset="MXFP8A16"), "fp8-g32-e8m0"),
    "transformers-fp8": (partial(writers.write_fp8, block=(64, 64)), "fp8-g64-float32"),
    "transformers-fp8-e8m0": (
        partial(writers.write_fp8, block=(64, 64), scale_fmt="ue8m0"),
        "fp8-g64-e8m0",
    ),
    "modelopt-fp8": (partial(writers.write_modelopt, recipe="FP8_DEFAULT_CFG"), "fp8-row-float32"),
    "modelopt-nvfp4": (
        partial(writers.write_modelopt, recipe="NVFP4_DEFAULT_CFG"),
        "nvfp4-g16-e4m3",
    ),
    "awq": (partial(writers.write_awq, group_size=64), "int4-g64-float16-zeros"),
    "gptq": (partial(gptq, bits=4, group_size=128, desc_act=False), "int4-g128-float16"),
    "gptq-act-order": (
        partial(gptq, bits=4, group_size=128, sym=False, desc_act=True, act_group_aware=False),
        "int4-g128-float16-zeros-reordered",
    ),
    "gptq-8": (
        partial(gptq, bits=8, group_size=-1, sym=False, desc_act=False),
        "int8-row-float16-zeros",
    ),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        real_folder(SMOLLM), dtype=torch.float32, num_hidden_layers=2
    )
    # ModelOpt copies whatever else lies where a model came from.
    model.save_pretrained(folder := tmp_path_factory.mktemp("original"))
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.mark.parametrize("case", CASES)
def test_values_and_scores(original, tmp_path, case):
    write, type_name = CASES[case]
    with torch.no_grad():
        expected = write(copy.deepcopy(original), tmp_path)
    tensors = Checkpoint(tmp_path).open_tensors("")
    assert len(expected) == 14
    oracle = copy.deepcopy(original)
    for name, weight in expected.items():
        assert tensors.dtype_name_of(f"{name}.weight") == type_name
        ours = torch.from_numpy(to_float32(tensors.read(f"{name}.weight", weight.shape)))
        # Where the library gives float32, only the order of two roundings may differ.
        rounding = 1e-6 if weight.dtype == torch.float32 else torch.finfo(weight.dtype).eps
        torch.testing.assert_close(ours, weight.float(), rtol=rounding, atol=1e-6, msg=name)
        oracle.get_submodule(name).weight.copy_(weight)

    token_ids = transformers.AutoTokenizer.from_pretrained(real_folder(SMOLLM))(TEXT).input_ids
    as_read = model_scores(oracle, token_ids)
    own_error = np.abs(as_read - model_scores(original, token_ids)).mean()
    errors = score_errors(as_read, tmp_path, token_ids)
    print(f"{case}: off by {errors.mean():.4f}, where the format is off by {own_error:.4f}")
    assert errors.mean() < max(0.25 * own_error, 0.1)
