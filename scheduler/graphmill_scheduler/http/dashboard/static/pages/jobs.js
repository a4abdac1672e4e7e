import { action, confirmed } from "../actions.js";
import { SCHEDULER, get, post } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { jobBadge } from "../outages.js";
import { chip, empty, heading, pager, quiet, sessionLink, table } from "../parts.js";
import { chosenTenant, go, href, state } from "../state.js";

const UNENDED = ["queued", "running"];
const STATUSES = [...UNENDED, "succeeded", "failed", "cancelled"];
const FIELDS = ["session", "graph", "tag"];

export async function load({ query: { session, graph, status, tag, after } }) {
  try {
    return await get("dashboard/jobs", { session, graph, status, tags: tag, after, limit: 50 });
  } catch (error) {
    // A slip in a filter must leave the filters there to be mended.
    if (error.status !== 400 && error.status !== 404) throw error;
    return { jobs: [], problem: error.message };
  }
}

export function view({ jobs, next, problem }, { query }) {
  const mayCancel = !query.status || UNENDED.includes(query.status);
  return [
    heading("Jobs", {
      below: `The tenant ${chosenTenant()}, newest first`,
      actions: [idBox(), mayCancel && action("Cancel these jobs", cancelAll, { danger: true })],
    }),
    h(
      "div.card",
      filters(query),
      jobs.length > 0 ? listing(jobs) : nothing(query, next, problem),
      pager("jobs", next),
    ),
  ];
}

function nothing(query, next, problem) {
  if (next) {
    return empty("jobs", "No match so far", "The next page searches older jobs.");
  }
  if (problem || ["status", "after", ...FIELDS].some((name) => query[name])) {
    return empty("jobs", "No job matches", format.sentence(problem ?? "try fewer filters."));
  }
  const command = `graphmill run MODEL INPUT --url ${SCHEDULER}`;
  return empty("jobs", "No jobs here", "Submit one with", command);
}

function idBox() {
  function onsubmit(event) {
    event.preventDefault();
    go(href(`jobs/${event.target.elements.job.value.trim().toLowerCase()}`));
  }
  const field = h("input", {
    name: "job",
    placeholder: "Job id",
    "aria-label": "Job id",
    title: "A job's id, such as 663754daedf3d",
    pattern: " *[0-9a-fA-F]{1,15} *",
    required: true,
    autocomplete: "off",
  });
  return h("form.fields", { onsubmit }, field, h("button", "Open"));
}

/** What is in the boxes counts, whether or not Enter was pressed. */
function typed() {
  const fields = [...new FormData(document.forms.filters)];
  return Object.fromEntries(fields.map(([name, text]) => [name, text.trim() || undefined]));
}

function filters({ after, ...query }) {
  const apply = (status) => (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(href("jobs", { ...typed(), status }));
  };
  const tab = (status) =>
    h(
      "a",
      {
        href: href("jobs", { ...query, status }),
        "aria-current": status === query.status && "true",
        onclick: apply(status),
      },
      format.sentence(status ?? "all"),
    );
  const field = (name) =>
    h("input", {
      name,
      value: query[name],
      placeholder: format.sentence(name),
      "aria-label": name,
      autocomplete: "off",
    });
  return h(
    "form.filters",
    { name: "filters", onsubmit: apply(query.status) },
    h("div.tabs", [undefined, ...STATUSES].map(tab)),
    h("div.fields", FIELDS.map(field), h("button", "Filter")),
  );
}

function listing(jobs) {
  const ran = (job) => job.ended_at && job.started_at && job.ended_at - job.started_at;
  return table(jobs, {
    Job: ({ id }) => h("a.mono", { href: href(`jobs/${id}`) }, id),
    Status: jobBadge,
    "Session.name": ({ session }) => sessionLink({ session }),
    "Graph.name.minor": (job) => [job.graph, " ", job.kind !== "run" && chip(job.kind)],
    "Notes.clip.minor": ({ status, error, tags }) => [
      tags.map((tag) => [chip(tag), " "]),
      status === "failed" && quiet(error?.error),
    ],
    "Submitted.number.minor": (job) => format.moment(job.submitted_at),
    "Waited.number.extra": (job) => job.timings && format.seconds(job.timings.queued),
    "Ran.number.extra": (job) => (ran(job) == null ? null : format.seconds(ran(job))),
  });
}

async function cancelAll() {
  const { session, graph, tag } = typed();
  const { status } = state.route.query;
  go(href("jobs", { session, graph, tag, status }));
  const here = state.route;
  const count = (before) =>
    get("dashboard/unended", { session, graph, status, tags: tag, before });
  const { jobs, exact, before } = await count();
  if (state.route !== here) return;

  const terms = Object.entries({ session, graph, tag })
    .filter(([, value]) => value)
    .map(([name, value]) => `the ${name} “${value}”`);
  const those = `${status ?? "queued or running"} job`;
  const having = terms.length ? ` with ${terms.join(" and ")}` : "";
  const place = `in the tenant ${chosenTenant()}`;
  if (exact && !jobs) {
    state.outcome = ["grey", "Nothing to cancel", `There is no ${those}${having} ${place}.`];
    return;
  }
  const amount = format.plural(jobs, "job");
  const extent = exact ? amount : jobs ? `at least ${amount}` : "all that match";
  const agreed = await confirmed(`Cancel ${extent}`, {
    question: `Cancel ${extent} ${place}?`,
    detail: [
      `That is every ${those}${having}, on any page. `,
      !exact && "The queue is too long to count them all. ",
      "Jobs submitted from now on are spared, unless they depend on one of these.",
    ],
    danger: true,
  });
  if (!agreed) return;

  const tags = tag ? [tag] : [];
  const done = await post("cancellations", { session, graph, status, tags, before });
  if (state.route !== here) return;
  const { jobs: writing } = await count(before);
  state.outcome = [
    writing ? "warn" : "good",
    `Cancelled ${format.plural(Math.max(0, done.count - writing), "job")}`,
    writing > 0 &&
      `Still cancelling ${format.plural(writing, "running write")}. ` +
        "Each ends when its worker gives it up, and takes effect if it finishes first.",
  ];
}
