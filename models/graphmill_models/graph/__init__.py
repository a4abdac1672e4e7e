"""The graph format, which holds no code, and the checks that a graph and its inputs must pass."""
