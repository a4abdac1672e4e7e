// What the overview and the workers' page both say of a worker.

import { action, guardedAction } from "./actions.js";
import { SCHEDULER, get, path, post } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { stallOf } from "./outages.js";
import { empty, quiet, sessionLink } from "./parts.js";
import { isOperator } from "./state.js";

const COLOURS = 8;
const colours = new Map();
const VERBS = { run: "Running", build: "Building", op: "Running an op in", checkpoint: "Saving" };
const STALLED_VERBS = { silent: "Last seen with", unreached: "Has not received" };

export async function loadFleet() {
  const [workload, { workers }] = await Promise.all([get("workload"), get("workers")]);
  return {
    workload,
    workers: workers.sort((a, b) => a.id.localeCompare(b.id, "en", { numeric: true })),
  };
}

export const noWorkers = () =>
  empty(
    "workers",
    "No worker is connected",
    "Jobs are accepted, and wait for one. Start it with",
    `graphmill worker --url ${SCHEDULER}`,
  );

/** The sessions in these contexts, largest first. A session has one colour on every worker. */
export function holdings(held) {
  const groups = Map.groupBy(held, ({ tenant, session }) => `${tenant}/${session}`);
  return [...groups]
    .map(([key, contexts]) => {
      if (!colours.has(key)) colours.set(key, `hue${colours.size % COLOURS}`);
      return {
        tenant: contexts[0].tenant,
        session: contexts[0].session,
        graphs: [...new Set(contexts.map(({ graph }) => graph).filter(Boolean))],
        bytes: contexts.reduce((sum, { bytes }) => sum + bytes, 0),
        tone: colours.get(key),
      };
    })
    .sort((a, b) => b.bytes - a.bytes);
}

export function memory(worker) {
  const held = holdings(worker.contexts);
  const used = held.reduce((sum, { bytes }) => sum + bytes, 0);
  return h(
    "div.memory",
    h(
      "div.bar",
      held.map(({ session, bytes, tone }) =>
        h("i", {
          class: tone,
          style: `width:${(100 * bytes) / worker.memory_bytes}%`,
          title: `${session}: ${format.bytes(bytes)}`,
        }),
      ),
    ),
    h("small", format.bytes(used), quiet(` of ${format.bytes(worker.memory_bytes)}`)),
  );
}

export function activity(worker, { tasks }) {
  const [task, ...later] = tasks.filter((held) => held.worker === worker.id);
  if (!task) return quiet(isOperator() ? "Idle" : "Nothing of yours");
  return h(
    "span",
    `${STALLED_VERBS[stallOf(worker.id)] ?? VERBS[task.kind]} `,
    sessionLink(task),
    task.graph && ` · ${task.graph}`,
    task.kind === "run" && quiet(` · ${format.plural(task.jobs, "job")}`),
    later.length > 0 && quiet(` · ${later.length} more leased`),
  );
}

export function control({ id, state }) {
  if (!isOperator()) return null;
  if (state !== "active") return action("Resume", () => post(path`workers/${id}/resume`));
  return guardedAction("Drain", () => post(path`workers/${id}/drain`), {
    question: `Drain ${id}?`,
    detail: "It finishes what it holds and saves its sessions, which then move. No job is lost.",
  });
}
