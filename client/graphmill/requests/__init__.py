"""Turns what a caller passes into checked requests, and sends each exactly once."""
