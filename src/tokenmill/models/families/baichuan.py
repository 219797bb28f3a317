"""Baichuan 1 and 2. No option says which version or size a config is, so its shape has to."""

from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.options import Options

_LAYERS_OF_13B = 40
_VOCAB_SIZE_OF_VERSION_2 = 125_696  # version 1 has 64,000; fine-tunes add a few tokens


def describe(options: Options) -> Decoder:
    context = options.count("model_max_length", 4096)
    llama = Llama(options.with_defaults(max_position_embeddings=context))
    attention = replace(llama.attention, qkv=("self_attn.W_pack",))
    if len(llama.layers) == _LAYERS_OF_13B or "max_position_embeddings" not in options:
        attention = replace(attention, rope=None, alibi_slopes=_alibi_slopes(attention.num_heads))
    return llama.decoder(
        (llama.block(attention, llama.mlp) for _ in llama.layers),
        is_head_normalized=llama.options.count("vocab_size") >= _VOCAB_SIZE_OF_VERSION_2,
    )


def _alibi_slopes(num_heads: int) -> tuple[float, ...]:
    """A geometric series over a power of two of the heads. The rest fall between its terms."""
    num_first = 1 << (num_heads.bit_length() - 1)
    steps = [*range(1, num_first + 1), *(i + 0.5 for i in range(num_heads - num_first))]
    return tuple(2 ** (-8 * step / num_first) for step in steps)
