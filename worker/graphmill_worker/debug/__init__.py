"""Looks inside a job, node by node: dumps, overflow checks and profiles."""
