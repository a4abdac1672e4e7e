"""Joins jobs into batches, and guards that this changes no job's answer."""
