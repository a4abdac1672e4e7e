"""Changes to a session that must take their turn among its jobs."""
