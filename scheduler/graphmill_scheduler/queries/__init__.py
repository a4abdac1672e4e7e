"""Read-only views, for the API and the dashboard."""
