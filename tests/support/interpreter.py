"""Makes Triton's interpreter take half as long, by leaving out two things that have no effect."""

import dataclasses

import triton
import triton.language as tl

# As a sitecustomize.py, it does the same for another process.
SITE_SCRIPT = f"import {__name__}; {__name__}.speed_up_interpreter()\n"


def speed_up_interpreter():
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    # It would swap the language's functions for its own again at every call of a helper. It
    # swaps those of the modules that a function's own module has imported.
    for function in (tl.sum.fn, speed_up_interpreter):
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    # It would look for overflows, and then ignore them.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
