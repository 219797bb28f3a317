"""What every vision tower does, and how it joins a language model."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tokenmill.checkpoints.tensors import Shape, Tensor, Tensors
from tokenmill.models.graph import Graph, Model
from tokenmill.models.layers.base import Scope
from tokenmill.models.layers.decoder import Block, Decoder
from tokenmill.models.ops import InsertFeatures, Matmul, Op
from tokenmill.models.options import MAX_HEADS, MAX_LAYERS, Options
from tokenmill.models.packed_ops import SelfAttend
from tokenmill.models.vision.stages import Encoding, StagedBlock, run_by_rows

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # as Pillow and the processors' settings number them


class Size(NamedTuple):
    width: int
    height: int


class Layout(NamedTuple):
    """What becomes of a picture of some size."""

    sizes: tuple[Size, ...]  # it is resized to each in turn
    text: str  # which takes the place of the tower's `marker`
    run_tokens: int  # each placeholder in the text stands for this many
    # If given, it is then cut into tiles of this size, row by row. The whole, shrunk, is the last.
    tile: Size | None = None


@dataclass(frozen=True)
class FeatureLayer:
    """Brings some columns of the images' features into the language model."""

    start: int = 0
    is_added: bool = False

    def forward(self, x: Op, scope: Scope) -> Op:
        return InsertFeatures(x, self.start, self.is_added)


class Tower(abc.ABC):
    """Encodes one tile at a time, to a row of features for each of its tokens.

    A token stands for a square of `merge_size` patches on a side. Patches are ordered by token, so
    merging them is a reshape. Attention does not care, as each patch knows its row and column.
    """

    marker: str  # the token that a chat template writes for an image
    placeholder: str  # the token whose rows are the image's
    delimiters = "", ""  # what a template writes around the marker
    module: str  # the start of its tensors' names
    first_matrix: str  # under `module`; a checkpoint without it was saved for text alone
    block_prefix: str  # likewise, with `{}` for the block's number
    block: Block
    merge_size: int
    tapped_blocks: tuple[int, ...] = ()  # their results give further columns of features
    has_grid_positions = False  # in the language model, its tokens' rope follows rows and columns
    max_joint_tokens = 0  # if a tile's tokens see each other there: the most that it can have
    input_id: int | None = None  # the id that its rows have there, if not the placeholder's

    def __init__(self, vision: Options, processor: Options) -> None:
        """Both `vision` and `processor` have the family's defaults."""
        vision.refuse_unless(num_channels=3, in_channels=3)
        processor.refuse_unless(do_resize=True, do_rescale=True, do_center_crop=False)
        self.hidden_size = vision.count("hidden_size")
        self.num_heads = vision.count("num_attention_heads", most=MAX_HEADS)
        self.num_blocks = vision.count("num_hidden_layers", most=MAX_LAYERS)
        self.patch_size = vision.count("patch_size")
        self.text_size = 0  # the language model's hidden size, once joined
        self.resample = processor.count("resample", least=0, most=5)
        mean, std = [0.5] * 3, [0.5] * 3
        if processor.flag("do_normalize", True):
            mean, std = (processor.numbers(key, 3) for key in ("image_mean", "image_std"))
        levels = (np.arange(256) * processor.number("rescale_factor", 1 / 255)).astype(np.float32)
        centres, spreads = np.array([mean, std], np.float32)[:, :, None]
        self._levels = (levels - centres) / spreads  # [channel, byte]
        self._blocks: list[StagedBlock] = []
        self._tables: dict[str, Tensor] = {}

    @property
    def token_pixels(self) -> int:
        """On each side."""
        return self.patch_size * self.merge_size

    @abc.abstractmethod
    def lay_out(self, size: Size) -> Layout: ...

    def is_stored_in(self, tensors: Tensors) -> bool:
        return f"{self.module}{self.first_matrix}.weight" in tensors

    def bind(self, decoder: Decoder, tensors: Tensors) -> Model:
        """The language model with this tower."""
        self.text_size = decoder.embedding_size
        blocks = list(decoder.blocks)
        for number in range(min(len(self.tapped_blocks), len(blocks))):
            blocks[number] += (FeatureLayer((number + 1) * self.text_size, is_added=True),)
        input_layers = FeatureLayer(), *decoder.input_layers
        model = replace(decoder, input_layers=input_layers, blocks=tuple(blocks)).bind(tensors)

        scope = Scope(tensors, self.module)
        graphs = {name: Graph.trace(rows=op) for name, op in self.trace_ends(scope).items()}
        for number in range(self.num_blocks):
            own = scope.nested(self.block_prefix.format(number))
            self._blocks.append(
                StagedBlock.trace(f"vision.{number}", self.block, self.hidden_size, own)
            )
            graphs |= self._blocks[-1].graphs
        graphs = {name: graph.rewrite(_as_tower_op) for name, graph in graphs.items()}
        weights = Model(graphs, 0).weights
        shapes = dict(item for weight in weights for item in weight.shapes())
        tables = {name: (self.module + name, shape) for name, shape in self.table_shapes().items()}
        tensors.check(shapes | dict(tables.values()), ignored=["*"])
        self._tables = {name: np.array(tensors.read(*item)) for name, item in tables.items()}
        decoding = {name: graph.rewrite(self.adapt) for name, graph in model.graphs.items()}
        return replace(model, graphs=decoding | graphs)

    def encode(self, pixels: Tensor) -> Encoding:
        """From bytes, [height, width, channel], to features. Its caller runs each stage."""
        patches, cells = self._cut(pixels)
        x = yield from run_by_rows("vision.embed", *self.embedding_inputs(patches, cells))
        angles = self.angles(cells)
        rotation = [] if angles is None else [np.hstack([np.cos(angles), np.sin(angles)])]
        tapped = []
        for number, block in enumerate(self._blocks):
            x = yield from block.run(x, rotation)
            if number in self.tapped_blocks:
                graph = f"vision.tap.{self.tapped_blocks.index(number)}"
                tapped.append((yield from run_by_rows(graph, self.merge(x))))
        return np.hstack([(yield from self.project(x)), *tapped])

    def merge(self, x: Tensor) -> Tensor:
        """Each token's patches, side by side."""
        return x.reshape(-1, self.merge_size**2 * x.shape[1])

    # What a family fills in.

    @abc.abstractmethod
    def trace_ends(self, scope: Scope) -> Mapping[str, Op]:
        """The graphs before and after the blocks: `vision.embed`, and those that `project` runs."""

    @abc.abstractmethod
    def embedding_inputs(self, patches: Tensor, cells: Tensor) -> list[Tensor]:
        """From [patch, channel, y, x], and each patch's row and column."""

    @abc.abstractmethod
    def project(self, x: Tensor) -> Encoding:
        """From the last block's rows to the tokens'."""

    def table_shapes(self) -> Mapping[str, Shape]:
        """Tensors under `module` that are used between the stages, and not in a graph."""
        return {}

    def angles(self, cells: Tensor) -> Tensor | None:
        """[patch, pair], if the blocks have a rope."""
        return None

    def adapt(self, op: Op) -> Op:
        """What an op of the language model becomes."""
        return op

    def _cut(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        side, merge, patch = self.token_pixels, self.merge_size, self.patch_size
        num_rows, num_columns = pixels.shape[0] // side, pixels.shape[1] // side
        pixels = pixels[: num_rows * side, : num_columns * side]
        split = pixels.reshape(num_rows, merge, patch, num_columns, merge, patch, 3)
        channels = split.transpose(6, 0, 3, 1, 4, 2, 5).reshape(3, -1, patch, patch)
        patches = np.stack(list(map(np.take, self._levels, channels)), 1)
        grid = np.indices((num_rows * merge, num_columns * merge))
        cells = grid.reshape(2, num_rows, merge, num_columns, merge).transpose(1, 3, 2, 4, 0)
        return patches, cells.reshape(-1, 2)


def axial_angles(cells: Tensor, head_size: int, base: float) -> Tensor:
    """The first half of the pairs turn with the first coordinate, and the rest with the second."""
    frequencies = base ** -(np.arange(0, head_size // 2, 2) / (head_size // 2))
    return np.outer(cells.astype(np.float32), frequencies.astype(np.float32)).reshape(
        len(cells), -1
    )


def rope_base(vision: Options, default: float) -> float:
    return vision.section("rope_parameters").number(
        "rope_theta", vision.number("rope_theta", default)
    )


def _as_tower_op(op: Op) -> Op:
    """With several GPUs, each has the whole tower."""
    if isinstance(op, SelfAttend):
        return replace(op, config=replace(op.config, is_long=True))
    if not isinstance(op, Matmul):
        return op
    return Matmul(op.rows, replace(op.matrix, role="tower", split=None), op.activation, op.residual)
