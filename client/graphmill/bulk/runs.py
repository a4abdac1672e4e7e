"""A run on a server: a session of its own, with one graph and one group of jobs."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from graphmill import Client, Graph, Group, Item, Session
from graphmill.bulk.deployed import Deployed
from graphmill.bulk.feeds import Cut, Feed
from graphmill.bulk.homes import KEEP_SECONDS
from graphmill.bulk.independence import checked
from graphmill.bulk.plans import RunPlan
from graphmill.bulk.progress import Reporter
from graphmill.files.snapshots import InputChanged
from graphmill.files.writers import TEXT_FORMATS
from graphmill_models.api.jobs import GroupInfo
from graphmill_models.errors import Conflict, InvalidInput, NotFound
from graphmill_models.ids import check_name
from graphmill_models.items.recipes import recipe_of

GROUP = "rows"
SESSION_PREFIX = "run-"
TRAINING_GRAPH = "train"
"""By which a run's session is known for that of a fine-tuning."""
POLL_SECONDS = 0.25
STALL_SECONDS = 5.0


class RunRecord(msgspec.Struct, frozen=True):
    """Stored with a run, so that `graphmill result` needs neither the model nor the input."""

    version: str
    rows: int
    rows_per_job: int
    cut: Cut
    kept: list[str]
    used: list[str]
    schema: str
    text_format: str
    """The format for standard output."""
    lasting: bool
    """Detached or named: the run stays on the server after its output is written."""
    separable: list[str]
    """The inputs that hold a job's rows, if the rows of a failed job may be run apart."""
    linked: str = ""
    """A digest of the image files that the rows lead to."""
    least_rows: int = 1
    priority: int | None = None
    params: dict[str, Any] = {}


@dataclass(frozen=True)
class Run:
    name: str
    client: Client
    session: Session
    group: Group
    record: RunRecord

    @classmethod
    def find(cls, client: Client, name: str) -> "Run | None":
        try:
            group = client.find_session(session_name(name)).group(GROUP)
            record = msgspec.json.decode(group.meta["manifest"], type=RunRecord)
        except (NotFound, KeyError):
            return None
        return cls(name, client, client.session(session_name(name)), group, record)

    def graph(self) -> Graph:
        return self.session.graph(self.group.graph)

    def rows_done(self, progress: GroupInfo) -> int:
        ended = progress.succeeded + progress.failed + progress.cancelled
        return min(ended * self.record.rows_per_job, self.record.rows)

    def wait(self, reporter: Reporter) -> None:
        done, since, explained = -1, time.monotonic(), False
        while not (progress := self.group.progress()).ended:
            if (now := self.rows_done(progress)) != done:
                done, since, explained = now, time.monotonic(), False
            elif not explained and time.monotonic() - since > STALL_SECONDS:
                explained = True
                self._explain_stall(progress, reporter)
            reporter.show("Running", done, self.record.rows)
            time.sleep(POLL_SECONDS)
        reporter.show("Running", self.record.rows, self.record.rows)

    def _explain_stall(self, progress: GroupInfo, reporter: Reporter) -> None:
        if not self.client.workers():
            reporter.notify(f"Waiting for a worker to join {self.client.url}")
        elif not progress.sealed:
            reporter.notify("Some rows are not uploaded. If `graphmill run` stopped, run it again")


def session_name(name: str) -> str:
    """Prefixed, so that a run can never replace or delete a session of the user's."""
    return check_name("run", SESSION_PREFIX + name)


def start(client: Client, plan: RunPlan, name: str, lasting: bool, reporter: Reporter) -> Run:
    """Uploads the rows that the server does not have yet."""
    source = plan.model.source
    if isinstance(source, Deployed) and source.session.name == session_name(name):
        raise InvalidInput(f"the run would replace the session of {source.name}; change its --name")
    with suppress(NotFound):
        client.find_session(session_name(name)).graph(TRAINING_GRAPH)
        raise Conflict(f"a fine-tuning is already named {name}; choose another --name")
    earlier = _earlier_run(client, plan, name, reporter)
    try:
        return _upload(client, plan, name, lasting, earlier, reporter)
    except Conflict as error:
        if isinstance(error, InputChanged) or not (earlier and plan.request.encode):
            raise
    _drop(earlier, f"What {plan.request.encode} gives", reporter)
    return _upload(client, plan, name, lasting, None, reporter)


def _upload(
    client: Client, plan: RunPlan, name: str, lasting: bool, earlier: Run | None, reporter: Reporter
) -> Run:
    request = plan.request
    # A function's answers may rest on any file, so they are compared with those uploaded before.
    trusted = not request.encode
    if earlier:
        session, graph = earlier.session, earlier.graph()
        record, progress = earlier.record, earlier.group.progress()
        done = f"{earlier.rows_done(progress):,} rows are already done"
        reporter.notify(f"Carrying on: {done}" + ", if they encode as before" * (not trusted))
        if request.priority != record.priority:
            reporter.notify(
                f"The run keeps the priority that it began with, {record.priority or 0}"
            )
        least = max(plan.feed.least_rows, record.least_rows)
        feed = replace(plan.feed, rows_per_job=record.rows_per_job, least_rows=least)
        submitted = progress.submitted if trusted else 0
        if progress.sealed and trusted:
            return earlier
    else:
        feed, submitted = checked(client, plan.model, plan.feed, request.priority), 0
        for notice in (*feed.table.notices, *feed.notices):
            reporter.notify(notice)
        record = _record(plan, feed, lasting)
        session, graph = _install(client, plan, feed, name, reporter)
    recipe, params = recipe_of(graph.codec), feed.params
    if feed.on_client and not (recipe and recipe.is_whole):
        # Version 0.1 began the run, or only transformers can prepare the model's images.
        feed, params = replace(feed, encode=feed.on_client), {}

    def reported(items: Iterator[Item]) -> Iterator[Item]:
        run, due = None, 0.0
        for item in items:
            if time.monotonic() > due and (run := run or Run.find(client, name)):
                reporter.show("Running", run.rows_done(run.group.progress()), record.rows)
                due = time.monotonic() + 2 * POLL_SECONDS
            yield item

    meta = None if earlier else {"manifest": msgspec.json.encode(record).decode()}
    # With a job a row, the rows that the server has need not be encoded again.
    skipped = submitted if feed.rows_per_job == 1 else 0
    items = reported(feed.items(skipped))
    try:
        group = graph.submit_all(
            items, GROUP, meta=meta, start=skipped, keep_for=KEEP_SECONDS, params=params or None
        )
    except InputChanged:
        # It can never be completed, and would keep its name from the run that takes its place.
        session.delete()
        raise
    return Run(name, client, session, group, record)


def _install(
    client: Client, plan: RunPlan, feed: Feed, name: str, reporter: Reporter
) -> tuple[Session, Graph]:
    model, request = plan.model, plan.request
    options = feed.options | {"priority": request.priority}
    if precision := request.precision_for(model):
        options["precision"] = precision
    if not isinstance(source := model.source, Deployed):
        return model.install(client, session_name(name), **options)
    if source.graph.snapshot.options.max_batch and feed.separable and not request.batch_size:
        options.pop("max_batch", None)
    session, graph = model.install(client, session_name(name), **options)
    try:
        source.check_reads_only(client, graph, reporter)
    except BaseException:
        session.delete()
        raise
    return session, graph


def _earlier_run(client: Client, plan: RunPlan, name: str, reporter: Reporter) -> Run | None:
    run = Run.find(client, name)
    if run and run.group.progress().cancelled:
        with suppress(NotFound):
            run.session.delete()
        return None
    if run is None or _is_same_work(run.record, plan):
        return run
    _drop(run, "The input", reporter)
    return None


def _drop(run: Run, changed: str, reporter: Reporter) -> None:
    if run.record.lasting:
        raise Conflict(
            f"the run {run.name} was started with another model, input, function or options. "
            f"Choose another --name, or remove it with `graphmill cancel {run.name} --delete`"
        )
    reporter.notify(f"{changed} has changed since the interrupted run. Starting anew")
    run.session.delete()


def _is_same_work(record: RunRecord, plan: RunPlan) -> bool:
    """The same bytes may lead to other images, or have been cut into rows by another version."""
    feed = plan.feed
    same_rows = (record.rows, record.kept, record.used) == (feed.table.count, feed.kept, feed.used)
    return record.version == plan.version and same_rows and record.linked in ("", feed.linked)


def _record(plan: RunPlan, feed: Feed, lasting: bool) -> RunRecord:
    given = plan.source.format
    return RunRecord(
        version=plan.version,
        rows=feed.table.count,
        rows_per_job=feed.rows_per_job,
        cut=feed.cut,
        kept=feed.kept,
        used=feed.used,
        schema=feed.table.schema,
        text_format=given if given in TEXT_FORMATS else "jsonl",
        lasting=lasting,
        separable=feed.separable,
        linked=feed.linked,
        least_rows=feed.least_rows,
        priority=plan.request.priority,
        params=feed.params,
    )
