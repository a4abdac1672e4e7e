"""The Python API: the handles that a program holds, for asyncio and for blocking callers."""
