"""An app for Celery's own tools: `celery -A graphmill_worker.monitor inspect ping`, or `flower`.

It finds the broker as the scheduler does, from `GRAPHMILL_BROKER` and `GRAPHMILL_BROKER_PREFIX`.
"""

from celery import Celery

from graphmill_models.broker.consumers import celery_settings
from graphmill_models.settings import SchedulerSettings

_settings = SchedulerSettings.from_environment()

app = Celery("graphmill")
app.conf.update(celery_settings(_settings.broker_url, _settings.broker_prefix))
