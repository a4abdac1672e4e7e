"""Every endpoint that the scheduler serves."""

from graphmill_models.api.blobs import PATH as BLOB
from graphmill_models.api.jobs import AWAIT, SUBMIT
from graphmill_models.api.protocol import REPORT
from graphmill_scheduler.http import dashboard
from graphmill_scheduler.http.endpoints import (
    accounts,
    blobs,
    fleet,
    groups,
    health,
    jobs,
    monitoring,
    probes,
    runs,
    sessions,
    variables,
    workers,
)
from graphmill_scheduler.http.handlers import Endpoint
from graphmill_scheduler.http.inference import models
from graphmill_scheduler.http.openai import (
    batches,
    catalogue,
    completions,
    embeddings,
    files,
    reranking,
    transcriptions,
)
from graphmill_scheduler.http.openapi import published

_TOPICS = (runs, jobs, groups, sessions, variables, blobs, fleet, accounts, workers, probes)
_BY_NAME = (models, catalogue, embeddings, reranking, completions, transcriptions, files, batches)
_WATCHING = (health, monitoring, dashboard)
_SERVED = [endpoint for topic in (*_TOPICS, *_BY_NAME, *_WATCHING) for endpoint in topic.endpoints]

_BUSIEST = {runs.RUN.path, SUBMIT.path, AWAIT.path, REPORT.path, BLOB, "/v2/models/{model}/infer"}
_BUSIEST |= {embeddings.EMBED.path}


def _rank(endpoint: Endpoint) -> tuple[bool, int]:
    """The router tries paths in turn, at about 0.6 µs each, so those that every job takes go first.

    Of the rest, `/v2/models/stats` must come before `/v2/models/{model}`.
    """
    return endpoint.path not in _BUSIEST, endpoint.path.count("{")


ENDPOINTS = sorted([*_SERVED, published(_SERVED)], key=_rank)
