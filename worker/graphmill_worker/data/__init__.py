"""Tensors as data: where they come from, their bytes, and whether their values are finite."""
