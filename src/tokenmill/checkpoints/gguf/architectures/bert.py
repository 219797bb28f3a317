"""The encoders. RoBERTa and XLM-R are written as BERT, with their positions counted from 0."""

from tokenmill.checkpoints.gguf.architectures.base import Architecture, Config, Names
from tokenmill.checkpoints.gguf.metadata import Metadata


def _encoder(metadata: Metadata, names: Names, model_type: str) -> Config:
    epsilon = metadata.get("attention.layer_norm_epsilon", float)
    config: Config = {"model_type": model_type, "layer_norm_eps": epsilon, "norm_eps": epsilon}
    if "cls.output.weight" in names:
        labels = metadata.get_list("classifier.output_labels", str, ["LABEL_0"])
        config["architectures"] = ["ForSequenceClassification"]
        config["id2label"] = {str(id): label for id, label in enumerate(labels)}
    return config


def _bert(metadata: Metadata, names: Names, config: Config) -> Config:
    if ("cls.weight" in names) != ("cls.output.weight" in names):
        raise metadata.unsupported("only a part of its classifier")
    return _encoder(metadata, names, "bert")


def _nomic_bert(metadata: Metadata, names: Names, config: Config) -> Config:
    return _encoder(metadata, names, "nomic_bert")


def _modern_bert(metadata: Metadata, names: Names, config: Config) -> Config:
    return _encoder(metadata, names, "modernbert") | {
        "classifier_pooling": "mean",  # the files do not say; as in llama.cpp
        "global_rope_theta": config["rope_theta"],
        "local_rope_theta": metadata.get("rope.freq_base_swa", float, 10_000.0),
        "local_attention": metadata.get("attention.sliding_window", int, 128),
        "global_attn_every_n_layers": metadata.get("attention.sliding_window_pattern", int, 3),
    }


_TABLES = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
}
BERT = Architecture(
    _bert,
    {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    },
    _TABLES
    | {
        "token_embd_norm": "embeddings.LayerNorm",
        "cls": "pooler.dense",
        "cls.output": "classifier",
    },
    block_prefix="encoder.layer",
    is_causal=False,
)
NOMIC_BERT = Architecture(
    _nomic_bert,
    {
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.out_proj",
        "attn_output_norm": "norm1",
        "ffn_gate": "mlp.fc12",
        "ffn_up": "mlp.fc11",
        "ffn_down": "mlp.fc2",
        "layer_output_norm": "norm2",
    },
    _TABLES | {"token_embd_norm": "emb_ln"},
    block_prefix="encoder.layers",
    is_causal=False,
)
MODERN_BERT = Architecture(
    _modern_bert,
    {
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.Wi",
        "ffn_down": "mlp.Wo",
    },
    {
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        "output_norm": "final_norm",
        "cls": "head.dense",
        "cls.norm": "head.norm",
        "cls.output": "classifier",
    },
    is_causal=False,
)
