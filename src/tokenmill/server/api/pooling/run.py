"""Runs a pooling request for any dialect, and writes its rows."""

import asyncio
import base64
import contextlib
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from tokenmill.core.budget import charge
from tokenmill.core.errors import GenerationError
from tokenmill.core.pooling import PoolingRequest, PoolingResult
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.pipeline.pooling.run import PoolingRun
from tokenmill.server.api.http import as_response, current_request, off_loop

Encoding = Literal["float", "base64"]

_BYTES_PER_INPUT = 600  # its item, and its object in the reply
_BYTES_PER_WRITTEN_VALUE = {"float": 56, "base64": 8}  # as an object, and as JSON
# So little work takes less time than handing it to a worker.
_QUICK_CHARACTERS = 1024
_QUICK_VALUES = 2**12
_QUICK_INPUTS = 64


async def pool(model: Pipeline, request: PoolingRequest) -> PoolingResult:
    """`model` comes from `find_model`, for a task other than chat."""
    admitted = current_request.get()
    watch, budget = admitted.watch_pooling(model.name), admitted.budget
    is_short = len(request.inputs) <= _QUICK_INPUTS

    def start() -> PoolingRun:
        charge(_BYTES_PER_INPUT * len(request.inputs), "its inputs", "input")
        return model.pool(request, admitted.client_id, admitted.scheduling_id)

    with contextlib.closing(start() if is_short else await budget.run(start)) as run:
        if is_short and run.num_characters <= _QUICK_CHARACTERS:
            run.submit_next()
        while not run.is_submitted:
            await budget.run(run.submit_next)
        try:
            for future in run.futures:
                await asyncio.wrap_future(future)
            is_quick = is_short and not request.is_per_token
            result = run.finish() if is_quick else await budget.run(run.finish)
        except GenerationError as error:
            watch(error)
            raise
    watch(result)
    return result


async def respond(
    result: PoolingResult, render: Callable[[], object], encoding: Encoding = "float"
) -> Response:
    num_bytes = _BYTES_PER_WRITTEN_VALUE[encoding] * result.rows.size

    def charge_and_render() -> object:
        charge(num_bytes, "the reply", "input")
        return render()

    is_quick = num_bytes <= _BYTES_PER_WRITTEN_VALUE["float"] * _QUICK_VALUES
    if is_quick and len(result.lengths) <= _QUICK_INPUTS:
        return as_response(charge_and_render())
    return await off_loop(charge_and_render)


def encode_values(values: NDArray[np.float32], encoding: Encoding) -> object:
    if encoding == "base64":
        return base64.b64encode(values.astype("<f4", copy=False).tobytes()).decode()
    return values.tolist()
