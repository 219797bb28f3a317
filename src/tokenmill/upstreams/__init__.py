"""Other servers, in the engine's place. Subclass a layout to replace the translation."""

from tokenmill.upstreams.layout import Call, Piece
from tokenmill.upstreams.triton_layouts import TritonLayout, VllmLayout

__all__ = ["Call", "Piece", "TritonLayout", "VllmLayout"]
