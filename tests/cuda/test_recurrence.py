"""Recurrent states through the backend: chunks, saved states, drafts and neighbours."""

import numpy as np
import pytest

from tests.support.checkpoints import make_tiny
from tests.support.cuda import cases
from tests.support.recurrent_steps import check_states, open_config
from tokenmill.backends.cuda.backend import CudaBackend

_NARROW = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 2}
MODELS = {
    "qwen3_5_text": _NARROW
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "intermediate_size": 9},
    "granitemoehybrid": {"num_local_experts": 0},
    "lfm2": {},
}


@pytest.mark.parametrize("name", cases(["qwen3_5_text"], MODELS))
def test_a_state_is_the_same_however_it_was_reached(name, tmp_path):
    make_tiny(name, **MODELS[name]).save_pretrained(tmp_path)
    check_states(CudaBackend(open_config(tmp_path, device="cuda")), np.testing.assert_array_equal)
