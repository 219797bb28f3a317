"""SigLIP, as SmolVLM (Idefics3) and Gemma 3 use it."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tokenmill.checkpoints.tensors import Shape, Tensor, to_float32
from tokenmill.models.layers.base import Linear, Residual, Scope
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.self_attention import SelfAttention
from tokenmill.models.ops import ACTIVATIONS, Attend, Matmul, Op
from tokenmill.models.options import Options
from tokenmill.models.packed_ops import InputRows
from tokenmill.models.vision.stages import Encoding, run_by_rows
from tokenmill.models.vision.tower import BILINEAR, LANCZOS, Layout, Size, Tower
from tokenmill.models.weights import Norm

_POSITIONS = "embeddings.position_embedding.weight"
_MAX_EDGE_PIXELS = 4096
_DELIMITER = "<fake_token_around_image>"


class _Siglip(Tower):
    """Takes square tiles of one size."""

    first_matrix = "embeddings.patch_embedding"
    block_prefix = "encoder.layers.{}."

    def __init__(self, vision: Options, processor: Options) -> None:
        vision = vision.with_defaults(intermediate_size=3072, num_hidden_layers=12, image_size=224)
        super().__init__(vision, processor.with_defaults(image_mean=[0.5] * 3, image_std=[0.5] * 3))
        self.tile_pixels = vision.count("image_size", least=self.patch_size)
        self.side_patches = self.tile_pixels // self.patch_size
        self.epsilon = vision.number("layer_norm_eps", 1e-6)
        head_size = self.hidden_size // self.num_heads
        attention = SelfAttention(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            num_kv_heads=self.num_heads,
            head_size=head_size,
            scale=head_size**-0.5,
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            has_qkv_bias=True,
            has_output_bias=True,
        )
        mlp = Mlp(
            hidden_size=self.hidden_size,
            size=vision.count("intermediate_size"),
            up=("mlp.fc1",),
            down="mlp.fc2",
            activation=vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
            has_bias=True,
        )
        self.block = (
            Residual(attention, self._norm("layer_norm1")),
            Residual(mlp, self._norm("layer_norm2")),
        )

    @property
    def tile_tokens(self) -> int:
        return (self.side_patches // self.merge_size) ** 2

    def table_shapes(self) -> Mapping[str, Shape]:
        return {_POSITIONS: (self.side_patches**2, self.hidden_size)}

    def trace_ends(self, scope: Scope) -> Mapping[str, Op]:
        width, stream = 3 * self.patch_size**2, InputRows(0, self.hidden_size)
        kernel = scope.matrix((self.first_matrix,), (self.hidden_size,), width, has_bias=True)
        positions = InputRows(1, self.hidden_size)
        return {
            "vision.embed": Matmul(InputRows(0, width), kernel, residual=positions),
            "vision.norm": scope.normalize(stream, self._norm("post_layernorm")),
        }

    def embedding_inputs(self, patches: Tensor, cells: Tensor) -> list[Tensor]:
        positions = self._tables[_POSITIONS][cells[:, 0] * self.side_patches + cells[:, 1]]
        return [patches.reshape(len(patches), -1), to_float32(positions)]

    def _norm(self, module: str) -> Norm:
        return Norm(module, self.hidden_size, "layer", self.epsilon)


class Idefics3Tower(_Siglip):
    marker = placeholder = "<image>"
    module = "vision_model."

    def __init__(self, config: Options, processor: Options) -> None:
        vision = config.section("vision_config")
        super().__init__(
            vision.with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32),
            processor.with_defaults(resample=LANCZOS),
        )
        self.merge_size = config.count("scale_factor", 2)
        config.require(
            self.side_patches % self.merge_size == 0, "scale_factor must divide a tile's patches"
        )
        self._longest_edge = processor.section("size").count("longest_edge", 4 * self.tile_pixels)
        self._splits = processor.flag("do_image_splitting", True)

    def lay_out(self, size: Size) -> Layout:
        """The roundings are those of transformers, on which the count of tiles depends."""
        side, rows = self.tile_pixels, self.placeholder
        scaled = _with_longest_edge(size, self._longest_edge, short_multiple=2)
        if max(scaled) > _MAX_EDGE_PIXELS:
            scaled = _with_longest_edge(scaled, _MAX_EDGE_PIXELS)
        tiled = _with_longest_edge(scaled, math.ceil(max(scaled) / side) * side, side)
        tile, overview = Size(side, side), f"{_DELIMITER}<global-img>{rows}{_DELIMITER}"
        if not self._splits or tiled == tile:
            return Layout((scaled, tile), overview, self.tile_tokens)
        lines = (
            "".join(
                f"{_DELIMITER}<row_{y + 1}_col_{x + 1}>{rows}" for x in range(tiled.width // side)
            )
            for y in range(tiled.height // side)
        )
        return Layout((scaled, tiled), "\n".join([*lines, "", overview]), self.tile_tokens, tile)

    def trace_ends(self, scope: Scope) -> Mapping[str, Op]:
        width = self.merge_size**2 * self.hidden_size
        connector = Linear("connector.modality_projection.proj", width, self.text_size)
        projected = connector.forward(InputRows(0, width), Scope(scope.tensors))
        return {**super().trace_ends(scope), "vision.project": projected}

    def project(self, x: Tensor) -> Encoding:
        x = yield from run_by_rows("vision.norm", x)
        return (yield from run_by_rows("vision.project", self.merge(x)))


class Gemma3Tower(_Siglip):
    marker = "<start_of_image>"
    module = "vision_tower."

    def __init__(self, config: Options, processor: Options) -> None:
        processor.refuse_unless(do_pan_and_scan=False)
        vision = config.section("vision_config")
        super().__init__(
            vision.with_defaults(hidden_size=768, num_attention_heads=12, patch_size=16),
            processor.with_defaults(resample=BILINEAR),
        )
        self.placeholder = str(processor.values.get("image_token", "<image_soft_token>"))
        self.max_joint_tokens = config.count("mm_tokens_per_image", 256)
        self.merge_size, rest = divmod(self.side_patches, math.isqrt(self.max_joint_tokens))
        config.require(
            not rest and self.tile_tokens == self.max_joint_tokens,
            "mm_tokens_per_image must be a square whose side divides a tile's patches",
        )

    def lay_out(self, size: Size) -> Layout:
        text = f"\n\n{self.marker}{self.placeholder}<end_of_image>\n\n"
        return Layout((Size(self.tile_pixels, self.tile_pixels),), text, self.tile_tokens)

    def trace_ends(self, scope: Scope) -> Mapping[str, Op]:
        own, width = Scope(scope.tensors, "multi_modal_projector."), self.hidden_size
        norm = Norm("mm_soft_emb_norm", width, "rms", self.epsilon, weight_offset=1)
        matrix = own.matrix(("mm_input_projection",), (self.text_size,), width, is_transposed=True)
        projected = Matmul(own.normalize(InputRows(0, width), norm), matrix)
        return {**super().trace_ends(scope), "vision.project": projected}

    def project(self, x: Tensor) -> Encoding:
        x = yield from run_by_rows("vision.norm", x)
        pooled = x.reshape(-1, self.merge_size**2, self.hidden_size).mean(1)
        return (yield from run_by_rows("vision.project", pooled))

    def adapt(self, op: Op) -> Op:
        if not isinstance(op, Attend):
            return op
        return replace(op, config=replace(op.config, sees_ahead=True))


def _with_longest_edge(size: Size, longest: int, short_multiple: int = 1) -> Size:
    ratio = size.width / size.height
    short = int(longest / ratio if size.width >= size.height else longest * ratio)
    short = max(math.ceil(short / short_multiple) * short_multiple, 1)
    return Size(longest, short) if size.width >= size.height else Size(short, longest)
