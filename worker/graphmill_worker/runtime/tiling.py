"""What a plug-in's tiling function is written with."""

from graphmill_worker.ops.tiling import Region, Tile, Tiler, elementwise, matmul

__all__ = ["Region", "Tile", "Tiler", "elementwise", "matmul"]
