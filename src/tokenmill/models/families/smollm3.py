"""SmolLM3: Llama, with some layers that have no rope."""

from tokenmill.models.families import llama
from tokenmill.models.options import Options
from tokenmill.models.spec import DecoderSpec


def describe(options: Options) -> DecoderSpec:
    options = options.with_defaults(
        vocab_size=128_256,
        hidden_size=2048,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=32_768,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    spec = llama.describe(options)
    step = options.count("no_rope_layer_interval", 4)
    ropeless = list(range(step - 1, spec.num_layers, step))
    if "no_rope_layers" in options:  # where, despite its name, 1 means rope
        has_rope = options.integers("no_rope_layers", spec.num_layers)
        ropeless = [layer for layer in range(spec.num_layers) if not has_rope[layer]]
    slides = options.flag("use_sliding_window", False)
    layers = llama.sliding_layers(options, spec, lambda layer: slides and layer in ropeless)
    return llama.with_window(options, spec.with_attention(ropeless, rope=None), layers)
