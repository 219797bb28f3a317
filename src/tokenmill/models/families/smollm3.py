"""SmolLM3: Llama, with some layers that have no rope."""

from dataclasses import replace

from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.options import Options


def describe(options: Options) -> Decoder:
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
    llama = Llama(options)
    period = options.count("no_rope_layer_interval", 4)
    has_rope = [(layer + 1) % period for layer in llama.layers]
    if "no_rope_layers" in options:  # where, despite its name, 1 means rope
        has_rope = options.integers("no_rope_layers", len(llama.layers))
    slides = options.flag("use_sliding_window", False)
    windows = llama.windows(lambda layer: slides and not has_rope[layer])
    ropes = [llama.attention.rope if own else None for own in has_rope]
    return llama.decoder(
        llama.block(replace(llama.attention, rope=rope, window=window), llama.mlp)
        for rope, window in zip(ropes, windows, strict=True)
    )
