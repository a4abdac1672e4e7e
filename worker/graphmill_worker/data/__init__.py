"""Tensors as data: where they come from, their bytes, and whether two of them agree."""
