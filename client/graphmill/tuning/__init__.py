"""Fine-tuning in one command: `graphmill train`, and `graphmill.train` in Python.

It is written with the public API alone. Every step, evaluation and decision is queued at the start,
so the server needs no client to finish.
"""
