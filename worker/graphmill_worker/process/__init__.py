"""One worker process as its scheduler sees it: Celery's messages in, and HTTP calls out."""
