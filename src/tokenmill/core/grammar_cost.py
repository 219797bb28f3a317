"""What llguidance takes for a grammar. Repeat counts add next to nothing.

A short grammar can still expand to a large lexer. So it is first compiled with little fuel,
llguidance's measure of work. If that runs out, it gets the full amount, at a higher charge.
"""

import re
from typing import NamedTuple

PARSER_BYTES = 32 * 2**10  # one reply's place in the grammar
_OUT_OF_FUEL = re.compile("too big|too many expressions|initial_lexer_fuel")


class CompileCost(NamedTuple):
    lexer_fuel: int
    scratch_bytes: int
    kept_bytes: int


def compile_costs(num_characters: int) -> tuple[CompileCost, CompileCost]:
    """Of the first try, and of the second. The bytes are rounded up from measurements."""
    plain = CompileCost(
        lexer_fuel=50_000 + 4 * num_characters,
        scratch_bytes=2**20 + 100 * num_characters,
        kept_bytes=48 * 2**10 + 40 * num_characters,
    )
    return plain, CompileCost(
        lexer_fuel=1_000_000 + 4 * num_characters,
        scratch_bytes=max(plain.scratch_bytes, 176 * 2**20),
        kept_bytes=max(plain.kept_bytes, 32 * 2**20),
    )


def is_out_of_fuel(error: str) -> bool:
    return bool(_OUT_OF_FUEL.search(error))
