"""What llguidance takes for a grammar, going by its length. Repeat counts add next to nothing."""

PARSER_BYTES = 32 * 2**10  # one reply's place in the grammar
_SCRATCH_BYTES = 2**20
_SCRATCH_BYTES_PER_CHARACTER = 100
_COMPILED_BYTES = 48 * 2**10
_COMPILED_BYTES_PER_CHARACTER = 40


def compile_scratch_bytes(num_characters: int) -> int:
    return _SCRATCH_BYTES + _SCRATCH_BYTES_PER_CHARACTER * num_characters


def compiled_bytes(num_characters: int) -> int:
    return _COMPILED_BYTES + _COMPILED_BYTES_PER_CHARACTER * num_characters
