"""Writes embedders and rerankers as GGUF, as llama.cpp's converter lays them out."""

import json

import gguf
import safetensors.numpy

_ARCHITECTURES = {
    "bert": "BERT",
    "roberta": "BERT",
    "nomic_bert": "NOMIC_BERT",
    "modernbert": "MODERN_BERT",
    "qwen3": "QWEN3",
    "gemma3_text": "GEMMA_EMBEDDING",
}
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3, None: 4}


def write_encoder_gguf(folder, path, mode=None, tensors=()):
    """In float32, with the folder's vocab.txt. None among `tensors` takes one away."""
    config = json.loads((folder / "config.json").read_text())
    kind = gguf.MODEL_ARCH[_ARCHITECTURES[config["model_type"]]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[kind])
    skipped = config["pad_token_id"] + 1 if config["model_type"] == "roberta" else 0
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"] - skipped)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_pooling_type(gguf.PoolingType(_POOLING_TYPES[mode]))
    if "rms_norm_eps" in config:
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(config["head_dim"])
    else:
        writer.add_layer_norm_eps(config.get("norm_eps") or config["layer_norm_eps"])
        writer.add_causal_attention(False)
    if rope := config.get("rope_parameters"):
        writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if window := config.get("local_attention") or config.get("sliding_window"):
        writer.add_sliding_window(window)

    spellings = (folder / "vocab.txt").read_text().splitlines()
    writer.add_tokenizer_model("bert")
    writer.add_token_list(list(map(_mark_start, spellings)))
    writer.add_token_type_count(config.get("type_vocab_size", 1))

    names, weights = gguf.get_tensor_name_map(kind, config["num_hidden_layers"]), {}
    for key, weight in safetensors.numpy.load_file(folder / "model.safetensors").items():
        key = key.removeprefix("roberta.")
        if key.startswith("pooler.") or key.endswith("position_ids"):
            continue
        if "position_embeddings" in key:
            weight = weight[skipped:]
        if kind == gguf.MODEL_ARCH.GEMMA_EMBEDDING and key.endswith("norm.weight"):
            weight = weight + 1
        name = names.get_name(key, (".weight", ".bias"))
        name = name or names.get_name(f"model.{key}", (".weight", ".bias"))
        weights[name] = weight[0] if weight.ndim == 2 and len(weight) == 1 else weight
    for name, weight in (weights | dict(tensors)).items():
        if weight is not None:
            writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _mark_start(text):
    if text.startswith("[") and text.endswith("]"):
        return text
    return text.removeprefix("##") if text.startswith("##") else f"▁{text}"
