"""A vision tower in a GGUF file of its own, llama.cpp's `mmproj`, presented as the original."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokenmill.checkpoints.folder import damaged
from tokenmill.checkpoints.gguf.architectures.base import Config, changed
from tokenmill.checkpoints.gguf.architectures.llama import unpermute
from tokenmill.checkpoints.gguf.header import Header
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.gguf.projector_names import BLOCK_NAMES, OUTER_NAMES
from tokenmill.checkpoints.gguf.weights import to_entry
from tokenmill.checkpoints.tensors import Entry, Shape, Tensor, to_float32
from tokenmill.checkpoints.vision_tensors import flatten_vision_tensors

_QWEN_AREAS = 256**2, 4096**2  # in pixels, as published. Most files leave them out.


@dataclass(frozen=True)
class Projector:
    path: Path
    header: Header

    @property
    def kind(self) -> str:
        for_both = self._section("clip.").get("projector_type", str, "")
        return self._vision.get("projector_type", str, for_both)

    def find_misfit(self, hidden_size: int) -> str | None:
        """Why it cannot serve a language model of that width."""
        if self.kind not in _CONFIGS:
            return f"it is of the type {self.kind!r:.40}, and those read are {', '.join(_CONFIGS)}"
        if self.kind == "pixtral" and "mm.patch_merger.weight" not in self.header.tensors:
            return "it is for Pixtral, and not for Mistral 3"
        if self._vision.get("projection_dim", int) != hidden_size:
            return "it was made for a model of another size"
        return None

    def read_config(self, text: Config, text_metadata: Metadata) -> Config:
        """config.json, as far as a tower reads it."""
        vision = self._vision
        shared = {
            "hidden_size": self._width,
            "intermediate_size": self._shape_of(f"v.blk.0.{self._respell('ffn_up')}.weight")[0],
            "num_hidden_layers": vision.get("block_count", int),
            "num_attention_heads": vision.get("attention.head_count", int),
            "image_size": vision.get("image_size", int),
            "patch_size": vision.get("patch_size", int),
            "layer_norm_eps": vision.get("attention.layer_norm_epsilon", float),
        }
        own = _CONFIGS[self.kind](self, text, text_metadata)
        return {"text_config": text, **own, "vision_config": shared | own.get("vision_config", {})}

    def read_processor_config(self) -> Config:
        vision, size = self._vision, self._vision.get("image_size", int)
        areas = zip(("min", "max"), _QWEN_AREAS, strict=True)
        return {
            "image_mean": vision.get_list("image_mean", float),
            "image_std": vision.get_list("image_std", float),
            "size": {"longest_edge": vision.get("preproc_image_size", int, size)},
            **{f"{end}_pixels": vision.get(f"image_{end}_pixels", int, n) for end, n in areas},
        }

    def list_tensors(self) -> dict[str, Entry]:
        """Without those that no tower here uses, such as an audio encoder's."""
        stored = {name: to_entry(tensor) for name, tensor in self.header.tensors.items()}
        entries = {}
        for name, entry in stored.items():
            if original := self._rename(name):
                restored = self._restore(original, entry, stored)
                entries[original] = replace(restored, may_be_unused=True)
        return flatten_vision_tensors(entries)

    def _rename(self, name: str) -> str | None:
        module, _, part = name.rpartition(".")
        outer, (prefix, inner) = OUTER_NAMES[self.kind], BLOCK_NAMES[self.kind]
        if name in outer or module in outer:
            return outer.get(name) or f"{outer[module]}.{part}"
        if tap := re.fullmatch(r"v\.deepstack\.(\d+)\.(\w+)", module):
            index = sum(block < int(tap[1]) for block in self._tapped_blocks)
            return (
                f"visual.deepstack_merger_list.{index}.{tap[2].replace('fc', 'linear_fc')}.{part}"
            )
        block = re.fullmatch(r"v\.blk\.(\d+)\.(\w+)", module)
        if not (block and (own := inner.get(self._respell(block[2])))):
            return None
        own = own if part == "weight" else own.removesuffix(".linear")
        return f"{prefix}{block[1]}.{own}.{part}"

    def _restore(self, name: str, entry: Entry, stored: Mapping[str, Entry]) -> Entry:
        """Undoes what the converter did to the tensor of an original name."""
        if name.endswith("mm_soft_emb_norm.weight"):
            return changed(entry, lambda weights: to_float32(weights) - 1, dtype_name="float32")
        if name.endswith(("_min", "_max")):
            return replace(entry, shape=())
        if name.endswith("patch_embedder.input_proj.weight"):
            shape = entry.shape[0], int(np.prod(entry.shape[1:]))
            return changed(entry, lambda rows: np.moveaxis(rows, 1, -1).reshape(shape), shape=shape)
        if name.endswith("patch_embed.proj.weight"):
            return self._join_frames(entry, stored.get("v.patch_embd.weight.1"))
        if self.kind == "pixtral":
            head_size = self._width // max(self._vision.get("attention.head_count", int), 1)
            return unpermute(name, entry, {"head_dim": head_size})
        return entry

    def _join_frames(self, first: Entry, second: Entry | None) -> Entry:
        if not (second and (read_second := second.read) and second.shape == first.shape):
            raise damaged(self.path, "the kernel of its second frame is missing")

        def join(kernel: Tensor) -> Tensor:
            return np.stack([to_float32(kernel), to_float32(read_second())], 2)

        shape = (*first.shape[:2], 2, *first.shape[2:])
        return changed(first, join, shape=shape, dtype_name="float32")

    def _respell(self, module: str) -> str:
        """Early converters swapped the names of the two matrices of an MLP."""
        is_swapped = self._shape_of("v.blk.0.ffn_up.weight")[-1] != self._width
        swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if is_swapped else {}
        return swaps.get(module, module)

    def _shape_of(self, name: str) -> Shape:
        if name not in self.header.tensors:
            raise damaged(self.path, f"it lacks the tensor {name}")
        return self.header.tensors[name].shape

    def _section(self, prefix: str) -> Metadata:
        return Metadata(self.path, self.header.metadata, prefix)

    @property
    def _vision(self) -> Metadata:
        return self._section("clip.vision.")

    @property
    def _width(self) -> int:
        return self._vision.get("embedding_length", int)

    @property
    def _tapped_blocks(self) -> list[int]:
        are_tapped = self._vision.get_list("is_deepstack_layers", bool, [])
        return [block for block, is_tapped in enumerate(are_tapped) if is_tapped]

    # What each kind adds to config.json.

    def _idefics3(self, text: Config, text_metadata: Metadata) -> Config:
        scale = self._vision.get("projector.scale_factor", int)
        return {"model_type": "idefics3", "scale_factor": scale}

    def _gemma3(self, text: Config, text_metadata: Metadata) -> Config:
        side = self._vision.get("image_size", int) // max(self._vision.get("patch_size", int), 1)
        scale = max(self._vision.get("projector.scale_factor", int, 4), 1)
        return {"model_type": "gemma3", "mm_tokens_per_image": (side // scale) ** 2}

    def _gemma4(self, text: Config, text_metadata: Metadata) -> Config:
        """No file says whether an image's tokens see each other. In the larger models they do."""
        (head_size,), tensors = self._shape_of("v.blk.0.attn_q_norm.weight"), self.header.tensors
        is_small = bool(text.get("hidden_size_per_layer_input"))
        return {
            "model_type": "gemma4",
            "text_config": {"use_bidirectional_attention": None if is_small else "vision"},
            "vision_config": {
                "head_dim": head_size,
                "num_key_value_heads": self._shape_of("v.blk.0.attn_k.weight")[0] // head_size,
                "pooling_kernel_size": self._vision.get("projector.scale_factor", int, 3),
                "position_embedding_size": self._shape_of("v.position_embd.weight")[1],
                "standardize": "v.std_bias" in tensors,
                "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
            },
        }

    def _pixtral(self, text: Config, text_metadata: Metadata) -> Config:
        uses_silu = self._section("clip.").get("use_silu", bool, False)
        return {
            "model_type": "mistral3",
            "spatial_merge_size": self._vision.get("spatial_merge_size", int),
            "multimodal_projector_bias": "mm.1.bias" in self.header.tensors,
            "vision_config": {"hidden_act": "silu" if uses_silu else "gelu"},
        }

    def _qwen(self, text: Config, text_metadata: Metadata) -> Config:
        sections = text_metadata.get_list("rope.dimension_sections", int)[:3]
        return {
            "model_type": "qwen3_vl",
            "text_config": {"rope_parameters": {"mrope_section": sections}},
            "vision_config": {
                "spatial_merge_size": self._vision.get("spatial_merge_size", int, 2),
                "num_position_embeddings": self._shape_of("v.position_embd.weight")[0],
                "deepstack_visual_indexes": self._tapped_blocks,
            },
        }


# By `clip.projector_type`.
_CONFIGS: Mapping[str, Callable[[Projector, Config, Metadata], Config]] = {
    "gemma3": Projector._gemma3,
    "gemma4v": Projector._gemma4,
    "idefics3": Projector._idefics3,
    "pixtral": Projector._pixtral,
    "qwen3vl_merger": Projector._qwen,
}
