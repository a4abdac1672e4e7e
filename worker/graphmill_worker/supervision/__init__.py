"""Keeps one worker process on each of a box's devices. Nothing here loads torch."""
