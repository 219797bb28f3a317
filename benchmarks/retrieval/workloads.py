"""The models, and real text of mixed lengths: the paragraphs of Python's own help."""

from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Encode = Callable[[Sequence[str]], Floats]  # a vector for each text, or its score for QUERY

QUERY = "how do I sort a list of words"
_PARAGRAPHS = list(
    dict.fromkeys(p for text in topics.values() for p in text.split("\n\n") if len(p) > 40)
)


class Contender(NamedTuple):
    name: str
    precision: str  # float32, bfloat16 or int8
    setups: list[Encode]  # the first puts every core on one batch


class Workload(NamedTuple):
    model: str
    num_texts: int
    max_tokens: int
    is_reranker: bool = False

    @property
    def texts(self) -> list[str]:
        return _PARAGRAPHS[:: len(_PARAGRAPHS) // self.num_texts][: self.num_texts]

    @property
    def calibration_texts(self) -> list[str]:
        """Others than those that are timed."""
        return _PARAGRAPHS[1 :: len(_PARAGRAPHS) // self.num_texts][:: self.num_texts // 32]


WORKLOADS = {
    "minilm": Workload("sentence-transformers/all-MiniLM-L6-v2", 256, 256),
    "mpnet": Workload("sentence-transformers/all-mpnet-base-v2", 64, 384),
    "reranker": Workload("cross-encoder/ms-marco-MiniLM-L6-v2", 256, 512, is_reranker=True),
}
