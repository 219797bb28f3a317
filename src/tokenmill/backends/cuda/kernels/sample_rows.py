"""The sampler's input and output, as rows of 32-bit words."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from tokenmill.backends.base import SAMPLE_ROW, StepOutput


def _word_of(name: str) -> tl.constexpr:
    assert SAMPLE_ROW.fields
    return tl.constexpr(SAMPLE_ROW.fields[name][1] // 4)


SAMPLE_WORDS = tl.constexpr(SAMPLE_ROW.itemsize // 4)
SEED, CHOICE, POSITION = map(_word_of, ("seed", "choice", "position"))
IS_GIVEN, GIVEN_ID, IS_MASKED = map(_word_of, ("is_given", "given_id", "is_masked"))
WANTS_LOGPROBS, NUM_TOP = map(_word_of, ("wants_logprobs", "num_top"))
TEMPERATURE, TOP_K, TOP_P = map(_word_of, ("temperature", "top_k", "top_p"))
MIN_P, TYPICAL_P = map(_word_of, ("min_p", "typical_p"))
REPETITION_PENALTY, FREQUENCY_PENALTY, PRESENCE_PENALTY = (
    _word_of(f"{name}_penalty") for name in ("repetition", "frequency", "presence")
)
SLOT, DRAFTS_START, DRAFTS_END = map(_word_of, ("slot", "drafts_start", "drafts_end"))
BANNED_START, BANNED_END = map(_word_of, ("banned_start", "banned_end"))

# A result starts as zeros. After these come an id and a logit for each of the likeliest tokens,
# in order of id. LOGIT is NaN if there was nothing to choose.
TOKEN_ID, RANK, LOGIT, PEAK, LOG_TOTAL, TOP = map(tl.constexpr, range(6))


def result_words(max_top: int) -> int:
    return int(TOP.value) + 2 * max_top


def read_results(results: NDArray[np.int32], samples: NDArray[np.void]) -> StepOutput:
    floats, top = results.view(np.float32), TOP.value
    peaks, log_totals = floats[:, PEAK.value, None], floats[:, LOG_TOTAL.value, None]
    top_ids, top_logits = results[:, top::2], floats[:, top + 1 :: 2]
    is_spare = np.arange(top_ids.shape[1]) >= samples["num_top"][:, None]
    order = np.lexsort((-top_logits, is_spare))  # stable, so ties go to the lower id
    return StepOutput(
        token_ids=results[:, TOKEN_ID.value],
        logprobs=(floats[:, LOGIT.value, None] - peaks - log_totals)[:, 0],
        ranks=results[:, RANK.value],
        top_ids=np.take_along_axis(top_ids, order, 1),
        top_logprobs=np.take_along_axis(top_logits, order, 1) - peaks - log_totals,
    )


@triton.jit
def load_float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def store_float(word, value):
    tl.store(word, value.to(tl.int32, bitcast=True))
