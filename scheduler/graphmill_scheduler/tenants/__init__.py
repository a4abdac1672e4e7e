"""What a tenant owns apart from its sessions: limits, tokens, blobs, chores and its accounts."""
