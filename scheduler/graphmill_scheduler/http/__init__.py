"""The scheduler's HTTP API. Handlers only parse, call and present.

A request comes in by `server`, is routed by `api`, has its token checked by `access`, waits for
its tenant's turn in `admission`, and is given as an `Exchange` to its handler
in `endpoints/`, `inference/`, `openai/` or `dashboard/`.
"""
