import { h } from "../dom.js";
import { activity, control, holdings, loadFleet, memory, noWorkers } from "../fleet.js";
import * as format from "../format.js";
import { workerBadge } from "../outages.js";
import { chip, facts, heading, quiet, sessionLink } from "../parts.js";

export const load = loadFleet;

export function view({ workload, workers }) {
  return [
    heading("Workers", { below: "Each is one process on one device" }),
    workers.length === 0
      ? h("div.card", noWorkers())
      : h(
          "div.grid.thirds",
          workers.map((worker) => workerCard(worker, workload)),
        ),
  ];
}

function workerCard(worker, workload) {
  const held = holdings(worker.contexts);
  const counters = Object.entries(worker.counters).sort();
  return h(
    "section.card",
    { key: worker.id, "aria-label": worker.id },
    h("header", h("h2", h("span.mono", worker.id), workerBadge(worker)), control(worker)),
    h(
      "div.body",
      h("p", activity(worker, workload)),
      facts({
        Device: [worker.device, quiet(` ${worker.arch}`)],
        Host: [worker.host, quiet(` pid ${worker.pid}`)],
        Serves: worker.tenant ? `${worker.tenant} alone` : "Any tenant that is not confined",
        Torch: worker.torch,
        "Up for": format.seconds(Math.round(workload.time - worker.started_at)),
      }),
      memory(worker),
      h(
        "ul.holdings",
        held.map((holding) =>
          h(
            "li",
            { class: holding.tone },
            h("i"),
            h("span", sessionLink(holding), " ", quiet(holding.graphs.join(", "))),
            h("b", format.bytes(holding.bytes)),
          ),
        ),
      ),
      counters.length > 0 &&
        h(
          "details",
          h("summary", "Counters"),
          h(
            "div.chips",
            counters.map(([name, value]) =>
              chip(quiet(name.replaceAll("_", " ")), ` ${format.count(value)}`),
            ),
          ),
        ),
    ),
  );
}
