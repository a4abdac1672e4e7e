"""Performs a task: fetch, build, compute, store, report. Start at `executor`."""
