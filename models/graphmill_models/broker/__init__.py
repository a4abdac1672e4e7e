"""The broker that carries tasks to workers, as Celery's messages. It holds nothing that matters."""
