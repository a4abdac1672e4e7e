"""What a tenant owns apart from its sessions: limits, tokens, blobs, builds and chores."""
