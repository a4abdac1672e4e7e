"""What a tenant owns apart from its sessions: its limits, tokens, blobs and compiled builds."""
