"""The original names of the tensors in an `mmproj` file, by its `clip.projector_type`."""

_SIGLIP_BLOCK = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_GATED = ("gate", "up", "down")
_PROJECTIONS = {"q": "q", "k": "k", "v": "v", "out": "o"}

# What precedes a block's number, and the modules after `v.blk.N.`.
BLOCK_NAMES = {
    "idefics3": ("vision_model.encoder.layers.", _SIGLIP_BLOCK),
    "gemma3": ("vision_tower.encoder.layers.", _SIGLIP_BLOCK),
    "gemma4v": (
        "vision_tower.encoder.layers.",
        {
            "ln1": "input_layernorm",
            "ln2": "pre_feedforward_layernorm",
            "attn_post_norm": "post_attention_layernorm",
            "ffn_post_norm": "post_feedforward_layernorm",
            "attn_q_norm": "self_attn.q_norm",
            "attn_k_norm": "self_attn.k_norm",
            **{f"attn_{k}": f"self_attn.{name}_proj.linear" for k, name in _PROJECTIONS.items()},
            **{f"ffn_{name}": f"mlp.{name}_proj.linear" for name in _GATED},
        },
    ),
    "pixtral": (
        "vision_tower.transformer.layers.",
        {
            "ln1": "attention_norm",
            "ln2": "ffn_norm",
            **{f"attn_{k}": f"attention.{name}_proj" for k, name in _PROJECTIONS.items()},
            **{f"ffn_{name}": f"feed_forward.{name}_proj" for name in _GATED},
        },
    ),
    "qwen3vl_merger": (
        "visual.blocks.",
        {
            "ln1": "norm1",
            "ln2": "norm2",
            "attn_qkv": "attn.qkv",
            "attn_out": "attn.proj",
            "ffn_up": "mlp.linear_fc1",
            "ffn_down": "mlp.linear_fc2",
        },
    ),
}


def _siglip(module: str) -> dict[str, str]:
    return {
        "v.patch_embd": f"{module}.embeddings.patch_embedding",
        "v.position_embd": f"{module}.embeddings.position_embedding",
        "v.post_ln": f"{module}.post_layernorm",
    }


# A key is a module, or one whole tensor.
OUTER_NAMES = {
    "idefics3": _siglip("vision_model") | {"mm.model.fc": "connector.modality_projection.proj"},
    "gemma3": {
        **_siglip("vision_tower"),
        "mm.input_projection": "multi_modal_projector.mm_input_projection",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    },
    "gemma4v": {
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
    },
    "pixtral": {
        "v.patch_embd": "vision_tower.patch_conv",
        "v.pre_ln": "vision_tower.ln_pre",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        "mm.1": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
    },
    "qwen3vl_merger": {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    },
}
