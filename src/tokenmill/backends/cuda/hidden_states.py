"""The hidden states that a multi-token-prediction layer reads, where recorded graphs find them."""

import numpy as np
import torch

from tokenmill.backends.base import Ints
from tokenmill.backends.cuda.device import Device


class HiddenStates:
    def __init__(self, gpu: Device, held_rows: torch.Tensor) -> None:
        """`held_rows` has the shape and the type of the largest step's."""
        self._gpu, self._max_rows = gpu, len(held_rows)
        self._saved = held_rows.new_zeros(2, *held_rows.shape)  # by `is_draft`
        self._sources = held_rows.new_zeros(self._max_rows, dtype=torch.int32)

    def update(self, hidden_rows: Ints) -> None:
        sources = np.where(hidden_rows < 0, self._max_rows + ~hidden_rows, hidden_rows)
        self._gpu.upload(sources, into=self._sources)

    def save(self, rows: torch.Tensor, is_draft: bool) -> None:
        self._saved[int(is_draft), : len(rows)] = rows

    def load(self, num_rows: int) -> torch.Tensor:
        return self._saved.flatten(0, 1).index_select(0, self._sources[:num_rows])
