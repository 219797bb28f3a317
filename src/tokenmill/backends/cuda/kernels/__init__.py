"""Triton kernels, each beside the function that launches it. Tensors are contiguous.

A count that changes from step to step is never a constexpr and is listed in `do_not_specialize`,
so that it compiles nothing. An index is widened to 64 bits before it is multiplied by a row's size.
After a `return` under a constexpr there is an `else`, since Triton compiles what follows otherwise.
"""
