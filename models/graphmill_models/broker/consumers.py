"""Celery's settings, for workers and for Celery's own tools."""

from typing import Any
from urllib.parse import quote

from graphmill_models.broker.addresses import FOLDER, SOCKET, redis_options


def celery_settings(url: str, prefix: str) -> dict[str, Any]:
    """The broker holds nothing that matters, so nothing is acknowledged late, kept or restored."""
    return {
        "accept_content": ["json"],
        "task_ignore_result": True,
        "task_acks_late": False,
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,
        "worker_cancel_long_running_tasks_on_connection_loss": False,
        "worker_disable_rate_limits": True,
        "worker_enable_prefetch_count_reduction": False,
        "worker_hijack_root_logger": False,
        # The scheduler decides how many tasks a worker holds.
        "worker_prefetch_multiplier": 0,
        **(_folder_settings(url) if url.startswith(FOLDER) else _redis_settings(url, prefix)),
    }


def _redis_settings(url: str, prefix: str) -> dict[str, Any]:
    options = redis_options(url)
    options.pop("connection_class", None)  # Kombu picks its own.
    return {
        "broker_url": url if url.startswith(SOCKET) else _without_query(url, options),
        "broker_transport": "graphmill_models.broker.redis_transport:RedisTransport",
        "broker_use_ssl": {name: options[name] for name in options if name.startswith("ssl_")},
        "broker_transport_options": {
            "url_options": options,
            "global_keyprefix": prefix,
            "ack_emulation": False,
            "priority_steps": [0],
            # Without these, a frozen Redis hangs its clients for ever.
            "socket_timeout": 5,
            "socket_connect_timeout": 5,
            "socket_keepalive": True,
            "health_check_interval": 5,
        },
    }


def _without_query(url: str, options: dict[str, Any]) -> str:
    """The same server, login and database, for tools that read only the URL, such as Flower."""
    user, password = (quote(options.get(part, ""), safe="") for part in ("username", "password"))
    host = options.get("host", "localhost")
    address = f"{f'[{host}]' if ':' in host else host}:{options.get('port', 6379)}"
    return f"{url.partition(':')[0]}://{user}:{password}@{address}/{options.get('db', 0)}"


def _folder_settings(url: str) -> dict[str, Any]:
    return {
        "broker_url": FOLDER,
        "broker_transport": "graphmill_models.broker.spool:FolderTransport",
        "broker_transport_options": {
            "control_folder": url.removeprefix(FOLDER),
            "polling_interval": 0.002,
        },
    }
