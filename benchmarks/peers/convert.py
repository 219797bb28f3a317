"""convert.py FOLDER FILE FORMAT: writes a SmolLM2 checkpoint as GGUF, for the peers."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import safetensors


def describe_model(writer: Any, config: dict[str, Any]) -> None:
    for add, key in [
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_eos_token_id, "eos_token_id"),
    ]:
        add(config[key])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def describe_tokenizer(writer: Any, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    kinds = [gguf.TokenType.NORMAL] * len(ids)
    for token in tokenizer["added_tokens"]:
        kinds[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(kinds)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    writer.add_chat_template(settings["chat_template"])


def add_weights(writer: Any, folder: Path, config: dict[str, Any], format: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        for key in file.offset_keys():
            weight = file.get_tensor(key).float().numpy()
            if "q_proj" in key or "k_proj" in key:  # GGUF rotates adjacent rows together
                by_half = weight.reshape(-1, 2, half_head, weight.shape[1])
                weight = by_half.swapaxes(1, 2).reshape(weight.shape)
            # As in our int4, the head stays in 8 bits.
            wanted = "Q8_0" if format == "Q4_0" and "embed_tokens" in key else format
            stored = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else wanted]
            name = names.get_name(key, try_suffixes=[".weight"])
            writer.add_tensor(name, gguf.quants.quantize(weight, stored), raw_dtype=stored)


def convert(folder: Path, path: Path, format: str) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{format}"])
    describe_model(writer, config)
    describe_tokenizer(writer, folder)
    add_weights(writer, folder, config, format)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)


def convert_and_requantize(folder: Path, path: Path, format: str) -> None:
    """Only llama.cpp itself writes the K types."""
    import llama_cpp

    wide, partial = path.with_suffix(".f16"), path.with_suffix(".partial")
    convert(folder, wide, "F16")
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{format}"]
    if llama_cpp.llama_model_quantize(bytes(wide), bytes(partial), settings):
        raise RuntimeError(f"llama.cpp could not write {format}")
    wide.unlink()
    partial.rename(path)


if __name__ == "__main__":
    write = convert_and_requantize if "_K" in sys.argv[3] else convert
    write(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
