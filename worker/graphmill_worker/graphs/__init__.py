"""Turns a graph's data into calls of torch's operators, and finds what those write."""
