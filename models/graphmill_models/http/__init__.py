"""Calling the scheduler over HTTP, as clients and workers do."""
