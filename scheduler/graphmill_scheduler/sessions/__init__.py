"""What a session holds: its graphs' revisions, variables, manifests, checkpoints and events."""
