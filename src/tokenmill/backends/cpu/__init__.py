"""The CPU backend: a thin layer over the C++ runtime in csrc/."""
