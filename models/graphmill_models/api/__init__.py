"""The messages and routes of the scheduler, for clients and workers. Times are Unix seconds."""
