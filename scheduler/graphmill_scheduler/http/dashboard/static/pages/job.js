import { guardedAction } from "../actions.js";
import { get, path, post } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { jobBadge, stallOf } from "../outages.js";
import {
  card,
  chip,
  empty,
  facts,
  heading,
  meter,
  notice,
  quiet,
  sessionLink,
  table,
} from "../parts.js";
import { backTo, chosenTenant, go, href, isOperator, state } from "../state.js";

const SLOWEST = 25;
const PHASES = {
  copy_in: ["Copy in", "hue5"],
  compute: ["Compute", "hue1"],
  copy_out: ["Copy out", "hue4"],
};
const STALLS = {
  silent: "whose heartbeats have stopped",
  unreached: "which has shown no sign of receiving it",
};

/** An ended job's profile never changes, and a dump may come with it, so it is fetched once. */
let known = { id: null, profile: null };

export async function load(route) {
  const { name } = route;
  const job = await get(path`jobs/${name}`).catch(async (error) => {
    // Ids are unique across tenants, so an operator is taken to the one that has the job.
    if (error.status === 404 && isOperator()) {
      const { tenant } = await get(path`jobs/${name}/tenant`);
      if (state.route === route && tenant !== chosenTenant()) {
        go(href(`jobs/${name}`, { tenant }), { replace: true });
      }
    }
    throw error;
  });
  if (job.ended_at && known.id !== job.id) {
    const { profile } = await get(path`jobs/${name}/insights`).catch((error) => {
      if (error.status !== 404) throw error;
      return { profile: null };
    });
    known = { id: job.id, profile };
  }
  return { job, profile: job.ended_at && known.profile };
}

export function view({ job, profile }) {
  const cancel = guardedAction("Cancel job", () => post(path`jobs/${job.id}/cancel`), {
    question: `Cancel job ${job.id} in the tenant ${chosenTenant()}?`,
    detail: "A write that its worker has already finished still takes effect.",
    danger: true,
  });
  return [
    heading([h("span.mono", job.id), jobBadge(job)], {
      above: h("a", { href: backTo("jobs") }, "Jobs"),
      actions: !job.ended_at && !job.cancelling && cancel,
    }),
    progressNotice(job),
    job.waiting_for &&
      notice("busy", "Why it waits", "It is waiting for ", linked(job.waiting_for), "."),
    job.error &&
      (job.status === "failed"
        ? notice("bad", "Why it failed", h("code", job.error.error))
        : notice("grey", "Cancelled", format.sentence(job.error.error))),
    h(
      "div.grid.lopsided",
      card("Timeline", null, timeline(job)),
      card("Details", null, details(job)),
    ),
    job.ended_at && job.started_at && profileCard(profile),
  ];
}

/** What its status alone does not say. */
function progressNotice({ status, cancelling, worker }) {
  if (cancelling && status === "running") {
    return notice(
      "warn",
      "Cancelling",
      "It writes variables, so it ends when its worker gives it up. ",
      "If the worker finishes it first, it succeeds and takes effect.",
    );
  }
  if (cancelling && status === "succeeded") {
    return notice("warn", "Too late to cancel", "Its worker finished first, so it took effect.");
  }
  const stall = status === "running" && stallOf(worker);
  if (!stall) return null;
  return notice("warn", "Why it is stalled", `It is leased to ${worker}, ${STALLS[stall]}.`);
}

/** A reason may name the job that this one waits for. */
function linked(reason) {
  return reason
    .split(/(?<=\bjob )([0-9a-f]{8,15})$/)
    .map((part, index) => (index % 2 ? h("a.mono", { href: href(`jobs/${part}`) }, part) : part));
}

function details(job) {
  const { session, graph } = job;
  return h(
    "div.body",
    facts({
      Session: sessionLink({ session }),
      Graph: graph && h("a", { href: href("jobs", { session, graph }) }, graph),
      Kind: job.kind,
      Priority: job.priority,
      Worker: job.worker && h("span.mono", job.worker),
      Attempts: job.attempts,
      "Jobs in its batch": job.batch_size,
      "Variables' version": job.version,
      Tenant: chosenTenant(),
      "Submitted by": format.actor(job.submitted_by),
      Tags: job.tags.length
        ? h(
            "div.chips",
            job.tags.map((tag) => chip(tag)),
          )
        : null,
    }),
  );
}

function timeline({ submitted_at: submitted, started_at: started, ended_at: ended, timings }) {
  const end = ended ?? Math.max(Date.now() / 1000, started ?? submitted);
  const bar = (label, tone, from, length, total) =>
    h(
      "div.span",
      { class: tone },
      h("span", label),
      h("div", h("i", { style: `left:${(100 * from) / total}%;width:${(100 * length) / total}%` })),
      h("b", format.seconds(length)),
    );
  const [total, waited] = [end - submitted || 1, (started ?? end) - submitted];

  // The device's phases get a scale of their own, as a long wait would leave them no width.
  const onDevice = Object.keys(PHASES).reduce((sum, phase) => sum + (timings?.[phase] ?? 0), 0);
  let from = 0;
  const phases =
    onDevice > 0 &&
    Object.entries(PHASES).map(([phase, [label, tone]]) => {
      from += timings[phase];
      return bar(label, tone, from - timings[phase], timings[phase], onDevice);
    });
  return h(
    "div.body",
    facts({
      Submitted: format.moment(submitted),
      Started: format.moment(started),
      Ended: format.moment(ended),
      "In all": format.seconds(end - submitted),
    }),
    h(
      "div.spans",
      bar("Queued", "hue2", 0, waited, total),
      started && bar("Running", "hue0", waited, end - started, total),
    ),
    phases && h("div.spans", h("h3", "Its batch on the device"), phases),
  );
}

function profileCard(profile) {
  if (!profile?.length) {
    return card(
      "Profile",
      null,
      empty(
        "overview",
        "No profile was kept",
        "To time each node of a job, submit it as",
        "graph.submit(inputs, profile=True)",
      ),
    );
  }
  const total = profile.reduce((sum, node) => sum + node.seconds, 0) || 1;
  const slowest = profile.toSorted((a, b) => b.seconds - a.seconds).slice(0, SLOWEST);
  const extent = profile.length > SLOWEST ? `The ${SLOWEST} slowest of ` : "";
  return card(
    "Profile",
    `${extent}${format.plural(profile.length, "node")}, ${format.seconds(total)}`,
    table(slowest, {
      "Node.name": ({ node }) => h("span.mono", node),
      "Layer.name.minor": ({ layer }) => (layer ? h("span.mono", layer) : null),
      "Operator.name.minor": ({ operator }) => h("span.mono", quiet(operator)),
      "Time.number": (node) => format.seconds(node.seconds),
      "Share.number": (node) => [
        format.percent(node.seconds / total),
        meter(node.seconds / (slowest[0].seconds || 1)),
      ],
    }),
  );
}
