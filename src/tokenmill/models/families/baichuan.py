"""Baichuan 1 and 2. No option says which version or size a config is, so its shape has to."""

from dataclasses import replace

from tokenmill.models.families import llama
from tokenmill.models.options import Options
from tokenmill.models.spec import DecoderSpec

_LAYERS_OF_13B = 40
_VOCAB_SIZE_OF_VERSION_2 = 125_696  # version 1 has 64,000; fine-tunes add a few tokens


def describe(options: Options) -> DecoderSpec:
    context = options.count("model_max_length", 4096)
    spec = llama.describe(options.with_defaults(max_position_embeddings=context))
    spec = replace(spec, is_head_normalized=spec.vocab_size >= _VOCAB_SIZE_OF_VERSION_2)
    if spec.num_layers == _LAYERS_OF_13B or "max_position_embeddings" not in options:
        slopes = _alibi_slopes(spec.attention[0].num_heads)
        spec = spec.with_attention(rope=None, alibi_slopes=slopes)
    return spec.with_names(qkv=("self_attn.W_pack",))


def _alibi_slopes(num_heads: int) -> tuple[float, ...]:
    """A geometric series over a power of two of the heads. The rest fall between its terms."""
    num_first = 1 << (num_heads.bit_length() - 1)
    steps = [*range(1, num_first + 1), *(i + 0.5 for i in range(num_heads - num_first))]
    return tuple(2 ** (-8 * step / num_first) for step in steps)
