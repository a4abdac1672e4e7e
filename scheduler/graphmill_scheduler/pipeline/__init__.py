"""The commit, and what comes before and after it. Start at `commits`."""
