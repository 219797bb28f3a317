"""DeepSeek V3 and R1, and GLM-4.7-Flash: latent attention, with the experts of GLM-4.5."""

from dataclasses import replace

from tokenmill.models.families.glm import read_shared_moe, with_mtp_layers
from tokenmill.models.families.llama import Llama
from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.layers.latent_attention import LatentAttention
from tokenmill.models.options import MAX_HEAD_SIZE, Options
from tokenmill.models.rope import rope_options, yarn_magnitude


def describe_deepseek_v3(options: Options) -> Decoder:
    options = options.with_defaults(
        vocab_size=129_280,
        hidden_size=7168,
        intermediate_size=18_432,
        moe_intermediate_size=2048,
        num_hidden_layers=61,
        num_attention_heads=128,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        v_head_dim=128,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
        max_position_embeddings=4096,
    )
    llama, num_dense = _read(options), options.count("first_k_dense_replace", 3, least=0)
    return _decoder(llama, 256, [layer >= num_dense for layer in llama.layers])


def describe_glm4_moe_lite(options: Options) -> Decoder:
    options = options.with_defaults(
        vocab_size=154_880,
        hidden_size=2048,
        intermediate_size=10_240,
        moe_intermediate_size=1536,
        num_hidden_layers=47,
        num_attention_heads=20,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        num_experts_per_tok=4,
        routed_scaling_factor=1.8,
        max_position_embeddings=202_752,
        rms_norm_eps=1e-5,
    )
    llama = _read(options)
    is_sparse = [layer > 0 for layer in llama.layers]
    if "mlp_layer_types" in options:
        kinds = {"dense": False, "sparse": True}
        is_sparse = options.choices("mlp_layer_types", kinds, len(llama.layers))
    return _decoder(llama, 64, is_sparse)


def _read(options: Options) -> Llama:
    options.refuse_unless(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    options.refuse_unless(llama_4_scaling_beta=None)
    head_size = options.count("qk_rope_head_dim", 64, most=MAX_HEAD_SIZE)
    options = options.with_defaults(norm_topk_prob=True, rope_interleave=True)
    return Llama(options.with_values(head_dim=head_size, num_key_value_heads=None))


def _decoder(llama: Llama, default_num_experts: int, is_sparse: list[bool]) -> Decoder:
    attention, moe = _attention(llama), read_shared_moe(llama, default_num_experts)
    blocks = (llama.block(attention, moe if own else llama.mlp) for own in is_sparse)
    return with_mtp_layers(llama.decoder(blocks), llama)


def _attention(llama: Llama) -> LatentAttention:
    options, plain, rope = llama.options, llama.attention, rope_options(llama.options)
    unrotated_size = options.count("qk_nope_head_dim", most=MAX_HEAD_SIZE)
    scale = (unrotated_size + plain.head_size) ** -0.5
    if rope.values["rope_type"] != "default" and rope.values.get("mscale_all_dim"):
        scale *= yarn_magnitude(rope, rope.number("mscale_all_dim")) ** 2
    assert plain.rope
    return LatentAttention(
        hidden_size=llama.hidden_size,
        num_heads=plain.num_heads,
        query_latent_size=options.optional("q_lora_rank", options.count),
        latent_size=options.count("kv_lora_rank", 512, most=MAX_HEAD_SIZE),
        unrotated_size=unrotated_size,
        value_size=options.count("v_head_dim", most=MAX_HEAD_SIZE),
        rope=replace(plain.rope, has_adjacent_pairs=options.flag("rope_interleave", False)),
        scale=scale,
        has_bias=plain.has_output_bias,
    )
