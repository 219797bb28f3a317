"""Checks that a change leaves seeded tokens and logprobs as they were, bit for bit.

Bits depend on the kernel set, so both versions run on this machine and no result is stored.
"""
