// What has stopped answering, and what that means for the workers and jobs that a page shows.

import { h } from "./dom.js";
import * as format from "./format.js";
import { badge, notice, quiet } from "./parts.js";
import { state } from "./state.js";

const NAMED = 3;
const SERVICES = {
  broker: [
    "The broker does not answer",
    "No new task reaches a shared worker. Jobs are accepted and kept, and run once it is back.",
  ],
  blobs: [
    "The blob store cannot be read",
    "Uploads fail, and so may jobs that need weights, graphs or large tensors from it.",
  ],
  disk: ["The database's disk is full", "New jobs are refused until it has room."],
};

/** `silent` or `unreached`, for a worker that may not be working on what it was leased. */
export const stallOf = (worker) =>
  ["silent", "unreached"].find((kind) => state.outages[kind].includes(worker));

export const workerBadge = (worker) => badge(stallOf(worker.id) ?? worker.state);

/** To the scheduler a job is `running` from its lease until its worker's report. */
export function jobBadge({ status, cancelling, worker }) {
  if (status !== "running") return badge(status);
  return badge(cancelling ? "cancelling" : stallOf(worker) ? "stalled" : status);
}

export function outageNotices() {
  const { services, silent, unreached } = state.outages;
  const isExplained = services.some(({ part }) => part === "broker");
  return [
    services.map(({ part, detail }) => {
      const [title, effect] = SERVICES[part];
      const cause = part !== "disk" && detail && [h("br"), quiet(format.sentence(detail))];
      return notice("bad", title, effect, cause);
    }),
    unreached.length > 0 &&
      !isExplained &&
      notice(
        "warn",
        `Tasks do not reach ${format.plural(unreached.length, "worker")}`,
        `The scheduler sends them again. If this lasts, check the way from ${some(unreached)} `,
        "to the broker.",
      ),
    silent.length > 0 &&
      notice(
        "warn",
        `No heartbeat from ${format.plural(silent.length, "worker")}`,
        `${some(silent)}. `,
        "A worker that stays silent is removed, and its jobs go back to the queue.",
      ),
  ];
}

function some(workers) {
  const others = workers.length - NAMED;
  const names = [...workers.slice(0, NAMED), ...(others > 0 ? [`${others} more`] : [])];
  return new Intl.ListFormat("en-GB").format(names);
}
