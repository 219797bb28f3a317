from tokenmill.backends.cpu import _native

KERNEL_SETS = _native.usable_kernel_sets()
