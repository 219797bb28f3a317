"""Chooses each token's experts, groups the tokens by expert, and adds the results up again."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import (
    INFINITY,
    divide_up,
    launch,
    power_of_two_from,
    wait_for_inputs,
)
from tokenmill.backends.cuda.kernels.matmul import Assignment
from tokenmill.models.ops import RouterConfig

_BLOCK = 1024  # values per program
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


def route(
    logits: torch.Tensor,
    routing: RouterConfig,
    selection_bias: torch.Tensor | None,
    expert_scales: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the weights of the chosen experts, each [token, choice], best first."""
    num_tokens, padded = len(logits), power_of_two_from(routing.num_experts)
    ids = logits.new_empty(num_tokens, routing.num_chosen, dtype=torch.int32)
    weights = logits.new_empty(ids.shape)
    tokens_per_program = max(1, _BLOCK // padded // 4)
    launch(
        _route,
        (divide_up(num_tokens, tokens_per_program),),
        *(logits, selection_bias, expert_scales, ids, weights, float(routing.scale), num_tokens),
        NUM_EXPERTS=routing.num_experts,
        NUM_CHOSEN=routing.num_chosen,
        NUM_GROUPS=routing.num_groups,
        NUM_CHOSEN_GROUPS=routing.num_chosen_groups,
        IS_SIGMOID=routing.scoring == "sigmoid",
        IS_NORMALIZED=routing.is_normalized,
        TOKENS=tokens_per_program,
        EXPERTS=padded,
        CHOICES=power_of_two_from(routing.num_chosen),
    )
    return ids, weights


@triton.jit(do_not_specialize=["num_tokens"])
def _route(
    logits,
    bias,
    expert_scales,
    ids,
    weights,
    scale,
    num_tokens,
    NUM_EXPERTS: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_CHOSEN_GROUPS: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    IS_NORMALIZED: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts = tl.broadcast_to(tl.arange(0, EXPERTS)[None, :], (TOKENS, EXPERTS))
    is_free = experts < NUM_EXPERTS
    sources = tl.minimum(tokens, num_tokens - 1) * NUM_EXPERTS + experts
    scores = tl.load(logits + sources, is_free, -INFINITY)
    if IS_SIGMOID:
        scores = 1 / (1 + tl.exp(-scores))
    else:
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, is_free, 0.0)
    # A NaN is chosen, so that it reaches the logits and fails its request.
    merits = tl.where(merits == merits, merits, INFINITY)
    if NUM_CHOSEN_GROUPS < NUM_GROUPS:
        groups = experts // (NUM_EXPERTS // NUM_GROUPS)
        merits = _keep_best_groups(merits, experts, groups, NUM_GROUPS, NUM_CHOSEN_GROUPS)

    choices = tl.arange(0, CHOICES)[None, :]
    chosen_ids = tl.full((TOKENS, CHOICES), 0, tl.int32)
    chosen_scores = tl.full((TOKENS, CHOICES), 0, tl.float32)
    total = tl.full((TOKENS, 1), _TINY, tl.float32)
    for choice in range(NUM_CHOSEN):
        best = _find_best(merits, experts, is_free)[1]
        score = tl.sum(tl.where(experts == best, scores, 0.0), 1)[:, None]
        chosen_ids = tl.where(choices == choice, best, chosen_ids)
        chosen_scores = tl.where(choices == choice, score, chosen_scores)
        total += score
        is_free &= experts != best
    if IS_NORMALIZED:
        chosen_scores /= total
    is_inside = (tokens < num_tokens) & (choices < NUM_CHOSEN)
    tl.store(ids + tokens * NUM_CHOSEN + choices, chosen_ids, is_inside)
    chosen_scores *= scale
    if expert_scales is not None:
        chosen_scores *= tl.load(expert_scales + chosen_ids, is_inside, 0.0)
    tl.store(weights + tokens * NUM_CHOSEN + choices, chosen_scores, is_inside)


@triton.jit
def _find_best(merits, labels, is_free):
    """Each row's highest free merit, and the lowest label that has it."""
    highest = tl.max(tl.where(is_free, merits, -INFINITY), 1)[:, None]
    return highest, tl.min(tl.where(is_free & (merits == highest), labels, 1 << 30), 1)[:, None]


@triton.jit
def _keep_best_groups(merits, experts, groups, NUM_GROUPS: tl.constexpr, NUM_KEPT: tl.constexpr):
    """A group's merit is the sum of its best two experts'."""
    group_merits = merits
    for group in range(NUM_GROUPS):
        highest, best = _find_best(merits, experts, groups == group)
        second = tl.max(tl.where((groups == group) & (experts != best), merits, -INFINITY), 1)
        group_merits = tl.where(groups == group, highest + second[:, None], group_merits)
    is_left = groups < NUM_GROUPS
    for _ in range(NUM_KEPT):
        is_left &= groups != _find_best(group_merits, groups, is_left)[1]
    return tl.where(is_left, -INFINITY, merits)


def assign(ids: torch.Tensor, num_experts: int) -> Assignment:
    members, counts = ids.new_empty(num_experts, len(ids)), ids.new_empty(num_experts)
    launch(_assign, (num_experts,), ids, members, counts, ids.numel(), len(ids), BLOCK=_BLOCK)
    return Assignment(members, counts, ids.numel())


@triton.jit(do_not_specialize=["num_rows", "num_tokens"])
def _assign(
    ids, members, counts, num_rows, num_tokens, BLOCK: tl.constexpr, IS_DEPENDENT: tl.constexpr
):
    wait_for_inputs(IS_DEPENDENT)
    expert = tl.program_id(0)
    count = 0
    for first in range(0, num_rows, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        is_member = tl.load(ids + rows, rows < num_rows, -1) == expert
        places = count + tl.cumsum(is_member.to(tl.int32), 0) - 1
        tl.store(members + expert * num_tokens + places, rows, is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts + expert, count)


def combine(
    results: torch.Tensor, weights: torch.Tensor, residual: torch.Tensor | None
) -> torch.Tensor:
    """residual + each token's [token * choice, width] results, weighted, in order of choice."""
    output = results.new_empty(len(weights), results.shape[1])
    size, width = output.numel(), output.shape[1]
    tensors = results, weights, residual, output
    grid = (divide_up(size, _BLOCK),)
    launch(_combine, grid, *tensors, size, width, CHOICES=weights.shape[1], BLOCK=_BLOCK)
    return output


@triton.jit
def _combine(
    results,
    weights,
    residual,
    output,
    size,
    width,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_inside = places < size
    total = tl.full((BLOCK,), 0, tl.float32)
    if residual is not None:
        total = tl.load(residual + places, is_inside, 0.0).to(tl.float32)
    for choice in tl.static_range(CHOICES):
        rows = (places // width).to(tl.int64) * CHOICES + choice
        result = tl.load(results + rows * width + places % width, is_inside, 0.0)
        total += tl.load(weights + rows, is_inside, 0.0) * result
    tl.store(output + places, total, is_inside)
