"""Gives Triton's interpreter the rules of a CUDA graph.

A graph's Python runs only while it is recorded. A replay repeats the same kernels and torch ops on
the same memory, so whatever a pass takes from the host stays as it was then.
"""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from tokenmill.backends.cuda.device import HostDevice


class RecordingDevice(HostDevice):
    def peak_bytes(self, work):
        """The warm-up, without its kernels, which would take hours."""
        with _recording_kernels([]):
            work()
        return 0

    def capture(self, work):
        calls = []
        with _recording_kernels(calls), _RecordingOps(calls):
            work()

        def replay():
            for call in calls:
                call()

        return replay


@contextlib.contextmanager
def _recording_kernels(calls):
    def record(*arguments, **options):
        calls.append(partial(run, *arguments, **options))

    run = InterpretedFunction.run
    with mock.patch.object(InterpretedFunction, "run", record):
        yield


class _RecordingOps(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        call = partial(op, *arguments, **options or {})
        if op.is_view:
            return call()
        if op._schema.is_mutable:
            self._calls.append(call)
            return arguments[0]
        result = call()
        assert torch.is_tensor(result), f"{op} would wait for the GPU"
        if "empty" not in op.name():
            self._calls.append(lambda: result.copy_(call()))
        elif result.is_floating_point():  # graphs share their memory, so none may rely on it
            self._calls.append(partial(result.fill_, torch.nan))
        return result
