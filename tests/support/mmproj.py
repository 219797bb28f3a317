"""Writes a model that reads images as two GGUF files, as llama.cpp's converter lays them out.

As a program, it converts SmolVLM: python -m tests.support.mmproj FOLDER NEW_FOLDER
"""

import json
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch

from tests.support.gguf_files import describe_byte_level, write_gguf

_KINDS = {"mistral3": "pixtral", "gemma4": "gemma4v", "qwen3_vl": "qwen3vl_merger"}
_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 64)
_IN_TOWER = re.compile(r"vis(ion|ual)|connector|multi_modal")


def write_language_model(folder, path, store=None, metadata=()):
    config = json.loads((folder / "config.json").read_text())
    text, plain = config["text_config"], path.parent / "plain"
    if sections := text.get("rope_parameters", {}).get("mrope_section"):
        text["model_type"] = "qwen3vl"
        metadata = {**dict(metadata), "qwen3vl.rope.dimension_sections": [*sections, 0]}
    weights = {
        re.sub(r"^(?!.*lm_head)(\w*model\.)+", "model.", key).removeprefix(
            "language_model."
        ): weight
        for key, weight in safetensors.torch.load_file(folder / "model.safetensors").items()
        if not _IN_TOWER.search(key)
    }
    plain.mkdir()
    (plain / "config.json").write_text(json.dumps(text))
    safetensors.torch.save_file(weights, plain / "model.safetensors")
    write_gguf(plain, path, store, metadata)
    (plain / "model.safetensors").unlink()
    return path


def write_mmproj(folder, path, format="F32", rename=lambda name: name):
    config = json.loads((folder / "config.json").read_text())
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    vision, kind = config["vision_config"], _KINDS.get(config["model_type"], config["model_type"])
    num_heads = vision.get("num_heads") or vision["num_attention_heads"]
    num_blocks = vision.get("depth") or vision["num_hidden_layers"]
    tapped, size = vision.get("deepstack_visual_indexes", []), processor.get("size", {})

    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_image_size(
        size["longest_edge"] if kind == "pixtral" else vision.get("image_size", 224)
    )
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(num_blocks)
    writer.add_vision_head_count(num_heads)
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_image_mean(processor.get("image_mean", [0.0] * 3))
    writer.add_vision_image_std(processor.get("image_std", [1.0] * 3))
    (writer.add_vision_use_silu if kind == "pixtral" else writer.add_vision_use_gelu)(True)
    if kind == "idefics3":
        writer.add_vision_projector_scale_factor(config["scale_factor"])
        writer.add_vision_preproc_image_size(size["longest_edge"])
    elif kind == "gemma3":
        side = vision["image_size"] // vision["patch_size"]
        writer.add_vision_projector_scale_factor(side // int(config["mm_tokens_per_image"] ** 0.5))
    elif kind == "pixtral":
        writer.add_vision_spatial_merge_size(config["spatial_merge_size"])
    elif tapped:
        writer.add_vision_is_deepstack_layers([block in tapped for block in range(num_blocks)])
        writer.add_vision_min_pixels(size["shortest_edge"])
        writer.add_vision_max_pixels(size["longest_edge"])

    for key, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        if _IN_TOWER.search(key):
            for name, weight in _convert(kind, key, tensor.float().numpy(), num_heads, tapped):
                is_matrix = weight.ndim == 2 and "embd" not in name
                stored = gguf.GGMLQuantizationType[format if is_matrix else "F32"]
                writer.add_tensor(rename(name), gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _convert(kind, key, weight, num_heads, tapped):
    key, part = key.removeprefix("model."), key.rpartition(".")[2]
    if key == "visual.patch_embed.proj.weight":
        return [(f"v.patch_embd.weight{'.1' * t}", weight[:, :, t].copy()) for t in (0, 1)]
    if found := re.match(r"visual.deepstack_merger_list.(\d+).(?:linear_)?(.*)", key):
        return [(f"v.deepstack.{tapped[int(found[1])]}.{found[2]}", weight)]
    if found := re.match(r"visual.merger.(\w+)", key):
        module = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[found[1]]
        return [(f"{module}.{part}", weight)]
    if kind == "pixtral" and re.search("[qk]_proj", key):
        halves = weight.reshape(num_heads, 2, -1, weight.shape[1])
        weight = halves.swapaxes(1, 2).reshape(weight.shape)
    if kind == "gemma3":
        weight = weight + key.endswith("soft_emb_norm.weight")
        key = re.sub(r"tower.(vision_model.)?", "tower.vision_model.", key)
        key = key.replace("_weight", ".weight")
    if key.endswith("input_proj.weight"):
        side = int((weight.shape[1] // 3) ** 0.5)
        weight = weight.reshape(-1, side, side, 3).transpose(0, 3, 1, 2).copy()
    if kind == "gemma4v":
        key = key.replace("vision_tower.encoder.", "vision_model.model.").replace(".linear.", ".")
        key = key.replace("_table", "_table.weight")
    suffixes = [".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"]
    name = _NAMES.get_name(key, suffixes) or _NAMES.get_name(f"model.{key}", suffixes)
    return [(name, np.atleast_1d(weight))]


def convert_smolvlm(folder, target):
    target.mkdir(parents=True)
    vocabulary = describe_byte_level(folder, "smollm") | {"tokenizer.ggml.add_bos_token": False}
    write_language_model(folder, target / "model.gguf", lambda *_: "F16", vocabulary)
    write_mmproj(folder, target / "mmproj.gguf", "F16")


if __name__ == "__main__":
    convert_smolvlm(*map(Path, sys.argv[1:]))
