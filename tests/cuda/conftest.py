"""These tests run on a GPU, or under Triton's interpreter if TRITON_INTERPRET is set."""

import dataclasses
import functools

import pytest

from tests.support.checkpoints import save_tiny
from tokenmill.backends.cuda.availability import check_gpus

triton = pytest.importorskip("triton")


@pytest.fixture(scope="session", autouse=True)
def gpu_or_interpreter():
    """The interpreter takes half as long without two things that have no effect."""
    check_gpus(1)
    with pytest.MonkeyPatch.context() as patch:
        if triton.knobs.runtime.interpret:
            from triton.runtime import interpreter

            from tokenmill.backends.cuda.kernels.common import narrow

            # It would swap the language's functions for its own again at every call of a helper.
            for function in (triton.language.sum, narrow):
                interpreter._patch_lang(function.fn)
            patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
            # It would look for overflows, and then ignore them.
            builder = interpreter.interpreter_builder
            options = dataclasses.replace(builder.options, sanitize_overflow=False)
            patch.setattr(builder, "options", options)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """As in the folder above, whose fixtures need the web stack."""
    return functools.cache(lambda name: save_tiny(name, tmp_path_factory.mktemp("tiny")))
