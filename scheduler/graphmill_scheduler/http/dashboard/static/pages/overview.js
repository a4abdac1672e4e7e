import { get } from "../api.js";
import { chart, legend } from "../charts.js";
import { h } from "../dom.js";
import { activity, holdings, loadFleet, memory, noWorkers } from "../fleet.js";
import * as format from "../format.js";
import { stallOf, workerBadge } from "../outages.js";
import {
  badge,
  card,
  empty,
  heading,
  meter,
  notice,
  quiet,
  sessionLink,
  table,
  tile,
} from "../parts.js";
import { href, isOperator, state } from "../state.js";

const WORKERS_SHOWN = 12;
const SESSIONS_NAMED = 8;

export async function load() {
  const [history, fleet] = await Promise.all([get("history"), loadFleet()]);
  return { history, ...fleet };
}

export function view({ history, workload, workers }) {
  const hasActive = workers.some((worker) => worker.state === "active");
  return [
    heading("Overview", {
      below: isOperator() ? "The whole fleet" : `The tenant ${state.identity.tenant}`,
    }),
    workload.unfit > 0 &&
      (hasActive
        ? unfitCard(workload)
        : notice(
            "warn",
            "Jobs are waiting, and no worker takes work",
            "They are safe, and start as soon as one joins or is resumed.",
          )),
    h("div.periods", recentTiles(history.recent), presentTiles(workload, workers)),
    h("div.grid.charts", charts(history.samples)),
    workersCard(workers, workload),
    h("div.grid.halves", queuesCard(workload), state.tenants.length > 1 && tenantsCard()),
  ];
}

const period = (name, ...tiles) =>
  h("section", { "aria-label": name }, h("h2", name), h("div.tiles", tiles));

function recentTiles({ seconds, succeeded, failed, p50, p99 }) {
  // The window is a whole number of samples, and so a little longer than a minute.
  const span = seconds >= 60 && seconds < 65 ? "minute" : format.seconds(Math.round(seconds));
  return period(
    `The last ${span}`,
    tile("Jobs a second", format.number(succeeded / (seconds || 1)), [
      `${format.count(succeeded)} succeeded`,
      failed > 0 && [", ", h("span.problem", `${format.count(failed)} failed`)],
    ]),
    tile(
      "Median latency",
      format.seconds(p50),
      succeeded ? `99% within ${format.seconds(p99)}` : "from submit to result",
    ),
  );
}

function presentTiles({ queued, running, tasks, waiting_seconds: waiting }, workers) {
  const active = workers.filter(({ id, state }) => state === "active" && stallOf(id) !== "silent");
  const busy = new Set(tasks.map((task) => task.worker).filter((id) => !stallOf(id))).size;
  return period(
    "Now",
    tile("Queued", format.count(queued), runningOf(running, tasks, " running")),
    tile("Work waiting", format.seconds(waiting), "of device time"),
    tile(
      "Active workers",
      `${active.length} of ${workers.length}`,
      isOperator() ? `${busy} busy` : `${busy} busy for you`,
    ),
  );
}

/** Of so many jobs that these tasks hold, those on a stalled worker are shown apart. */
function runningOf(leased, tasks, suffix) {
  // A build may be a graph's first, which counts as no job.
  const held = tasks.filter((task) => stallOf(task.worker) && task.kind !== "build");
  const stalled = Math.min(
    leased,
    held.reduce((sum, task) => sum + task.jobs, 0),
  );
  return [
    format.count(leased - stalled),
    suffix,
    stalled > 0 && [", ", h("span.problem", `${format.count(stalled)} stalled`)],
  ];
}

const queueLink = ({ session, tenant }, jobs) =>
  h("a", { href: href("jobs", { session, tenant, status: "queued" }) }, format.count(jobs));

function unfitCard({ unfit, unfit_sessions: sessions }) {
  const listed = sessions.reduce((sum, load) => sum + load.unfit, 0);
  return h(
    "div.flagged.warn",
    card(
      `${format.plural(unfit, "job")} ${unfit === 1 ? "fits" : "fit"} no worker`,
      listed < unfit && `The ${sessions.length} sessions with the most`,
      table(sessions, {
        "Session.name": sessionLink,
        "Waits for.name": (load) => format.sentence(load.waiting_for),
        "Jobs.number": (load) => queueLink(load, load.unfit),
      }),
    ),
  );
}

function charts(samples) {
  const xs = samples.map((sample) => sample.time);
  const end = xs.at(-1) ?? 0;
  const span = Math.max(60, end - (xs[0] ?? end));
  const step =
    [20, 30, 60, 120, 180].find((length) => span / length < 4) ?? 60 * Math.ceil(span / 240);
  const x = {
    range: [end - span, end],
    ticks: Array.from({ length: Math.floor(span / step) + 1 }, (_, index) => end - index * step),
    label: (time) => (time === end ? "now" : `−${format.seconds(Math.round(end - time))}`),
    show: format.clock,
  };
  function plot(name, y, blank, tones) {
    const series = Object.entries(tones).map(([label, tone], index) => ({
      label,
      tone,
      filled: index === 0,
      values: samples.map((sample) => sample[label]),
    }));
    return card(name, legend(series), chart({ name, xs, series, x, y, blank }));
  }
  const counts = { show: format.number, least: 4 };
  const soon = "Taking the first sample";
  return [
    plot("Throughput", counts, soon, { succeeded: "hue1", failed: "bad", cancelled: "grey" }),
    plot("Latency", { show: format.seconds }, "No job has succeeded lately", {
      p50: "hue0",
      p95: "hue4",
      p99: "hue3",
    }),
    plot("Queue depth", counts, soon, { queued: "hue2", running: "hue0" }),
  ];
}

function workersCard(workers, workload) {
  if (!workers.length) return card("Workers", null, noWorkers());
  const shown = workers.slice(0, WORKERS_SHOWN);
  const largest = holdings(shown.flatMap((worker) => worker.contexts)).slice(0, SESSIONS_NAMED);
  return card(
    "Workers",
    legend(largest.map(({ session, tone }) => ({ label: session, tone }))),
    table(shown, {
      "Worker.name": (worker) => h("a.mono", { href: href("workers") }, worker.id),
      "Device.extra": (worker) => [worker.device, quiet(` ${worker.arch}`)],
      State: (worker) => workerBadge(worker),
      "Doing.name.minor": (worker) => activity(worker, workload),
      "Memory by session.roomy": memory,
    }),
    workers.length > shown.length &&
      h("footer.pager", h("a", { href: href("workers") }, `All ${workers.length} workers`)),
  );
}

function queuesCard({ sessions, tasks }) {
  const tasksOf = ({ tenant, session }) =>
    tasks.filter((task) => task.tenant === tenant && task.session === session);
  const most = Math.max(...sessions.map((load) => load.waiting_seconds)) || 1;
  return card(
    "Busiest sessions",
    null,
    sessions.length === 0
      ? empty("sessions", "Nothing is waiting", "Sessions with queued or running jobs show here.")
      : table(sessions, {
          "Session.name.wide": (load) => [sessionLink(load), " ", load.paused && badge("paused")],
          "Queued.number": (load) => queueLink(load, load.queued),
          "Running.number.spare": (load) => runningOf(load.running, tasksOf(load)),
          "Work waiting.number": (load) => [
            format.seconds(load.waiting_seconds),
            meter(load.waiting_seconds / most),
          ],
        }),
  );
}

function tenantsCard() {
  const tenants = state.tenants.toSorted((a, b) => b.device_seconds - a.device_seconds);
  const most = tenants[0].device_seconds || 1;
  return card(
    "Tenants",
    null,
    table(tenants.slice(0, 10), {
      "Tenant.name.wide": ({ name }) => h("a", { href: href("sessions", { tenant: name }) }, name),
      "Weight.number.spare": (tenant) => format.number(tenant.weight),
      "Queued.number": (tenant) => format.count(tenant.waiting),
      "Stored.number.spare": (tenant) => format.bytes(tenant.stored_bytes),
      "Device time.number": (tenant) => [
        format.seconds(tenant.device_seconds),
        meter(tenant.device_seconds / most),
      ],
    }),
  );
}
