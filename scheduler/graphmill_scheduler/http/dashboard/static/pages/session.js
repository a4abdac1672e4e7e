import { action } from "../actions.js";
import { get, path, post } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, card, chip, empty, heading, notice, quiet, table, tile } from "../parts.js";
import { backTo, chosenTenant, href, redraw } from "../state.js";
import { curves, evaluationsCard, metrics, progress } from "../training.js";
import { badges } from "./sessions.js";

const ROWS = 200;
const CHARTED_GRAPHS = 8;
const NO_DEFAULT = ["max_batch", "pad", "accumulate", "clip_norm"];
const DEFAULTS = { precision: "exact", layout: "auto", compile: "auto" };

let sought = { session: null, text: "" };

export async function load({ name }) {
  const base = path`sessions/${name}`;
  const [session, { graphs }, { variables }, { checkpoints }, evaluations] = await Promise.all([
    ...["", "/graphs", "/variables", "/checkpoints"].map((part) => get(base + part)),
    allEvaluations(base),
  ]);
  const charted = graphs.filter((graph) => graph.options.summary).slice(0, CHARTED_GRAPHS);
  const summaries = await Promise.all(
    charted.map(async (graph) => ({
      graph: graph.name,
      ...(await get(base + path`/graphs/${graph.name}/curves`)),
    })),
  );
  return { session, graphs, variables, checkpoints, summaries, evaluations };
}

async function allEvaluations(base, after) {
  const { evaluations, next } = await get(`${base}/evaluations`, { after });
  return next ? evaluations.concat(await allEvaluations(base, next)) : evaluations;
}

export function view({ session, graphs, variables, checkpoints, summaries, evaluations }) {
  const { name } = session;
  const isHeld = session.paused || (session.stopped && session.state === "open");
  const change = isHeld ? "resume" : "pause";
  return [
    heading([name, badges(session)], {
      above: h("a", { href: backTo("sessions") }, "Sessions"),
      below: `In the tenant ${chosenTenant()}`,
      actions: [
        h("a.button", { href: href("jobs", { session: name }) }, "Its jobs"),
        action(format.sentence(change), () => post(path`sessions/${name}/${change}`)),
      ],
    }),
    session.broken && notice("bad", "Its jobs fail until it is restored", session.broken),
    session.stopped && notice("warn", "Its training has stopped", format.sentence(session.stopped)),
    session.drift && notice("warn", "A replayed write gave another result", session.drift),
    h(
      "div.tiles",
      tile("Queued", format.count(session.queued), `${format.count(session.running)} running`),
      tile("Writes", format.count(session.version), "have taken effect"),
      tile(
        "Unsaved",
        format.count(session.unsaved),
        session.unsaved ? `in the log${session.home ? `, on ${session.home}` : ""}` : "all saved",
      ),
      tile("Device", session.options.device ?? "any", "that its jobs ask for"),
    ),
    progress(session, graphs, evaluations),
    curves(summaries, graphs),
    evaluationsCard(evaluations),
    graphsCard(name, graphs, variables),
    h("div.grid.lopsided.ragged", variablesCard(name, variables), checkpointsCard(checkpoints)),
  ];
}

function graphsCard(session, graphs, variables) {
  const weight = (names) =>
    [...new Set(names)].reduce((sum, n) => sum + (variables[n]?.bytes ?? 0), 0);
  const ports = (list) =>
    list.map((port) => h("div.mono", port.name, quiet(` ${format.tensor(port)}`)));
  return card(
    "Graphs",
    format.count(graphs.length),
    graphs.length === 0
      ? empty("sessions", "No graphs", "Add one with", "session.add_graph(name, model)")
      : table(graphs.slice(0, ROWS), {
          "Graph.name": (graph) => [
            h("a", { href: href("jobs", { session, graph: graph.name }) }, graph.name),
            graph.notice && h("p.remark", graph.notice),
          ],
          Build: ({ built, needs_rebuild: stale }) =>
            badge(built ? (stale ? "needs rebuild" : "built") : "not built yet"),
          "Inputs.name.extra": (graph) => ports(graph.signature.inputs),
          "Outputs.name.extra": (graph) => ports(graph.signature.outputs),
          "Options.name.minor": (graph) =>
            h(
              "div.chips",
              traits(graph).map((trait) => chip(trait)),
            ),
          "Variables.number.minor": (graph) => [
            format.count(graph.variables.length),
            quiet(` · ${format.bytes(weight(graph.variables))}`),
          ],
          "Memory needed.number.minor": (graph) => [
            format.bytes(graph.bytes),
            graph.options.optimizer && h("p.remark", "with gradients and optimiser state"),
          ],
          "Jobs done.number": (graph) => format.count(graph.steps),
        }),
  );
}

/** What sets a graph apart from one with no options. */
function traits({ options, writes, built }) {
  // Until its first build, every graph counts as one that writes.
  const chosen = Object.keys(DEFAULTS).filter((name) => options[name] !== DEFAULTS[name]);
  const show = (value) => (typeof value === "object" ? JSON.stringify(value) : value);
  return [
    options.optimizer?.name ?? (writes && built && "writes"),
    ...[...NO_DEFAULT, ...chosen].map((name) => options[name] && `${name}=${show(options[name])}`),
  ].filter(Boolean);
}

function variablesCard(session, variables) {
  if (sought.session !== session) sought = { session, text: "" };
  const all = Object.entries(variables).map(([name, variable]) => ({ name, ...variable }));
  const found = all.filter(({ name }) => name.toLowerCase().includes(sought.text.toLowerCase()));
  function oninput({ target }) {
    sought.text = target.value;
    redraw();
  }
  const search = h("input", {
    type: "search",
    placeholder: `Search ${format.plural(all.length, "variable")}`,
    "aria-label": "Search variables",
    value: sought.text,
    oninput,
  });
  function origin({ version, modified }) {
    if (version > 0) return `set by write ${format.count(version)}`;
    return modified ? "changed" : quiet("as uploaded");
  }
  const marked = (changed, words) => (changed ? h("span.badge.busy", words) : quiet(words));
  return card(
    "Variables",
    all.length > 0 && search,
    found.length === 0
      ? empty(
          "sessions",
          "No variables",
          all.length ? "No name has that in it." : "Graphs bring them.",
        )
      : h(
          "div.tall",
          table(found.slice(0, ROWS), {
            "Name.name": ({ name }) => h("span.mono", name),
            "Tensor.name.minor": (variable) => h("span.mono.quiet", format.tensor(variable)),
            Value: origin,
            "Format.wrap.spare": ({ layout, dtype, resident_dtype: resident, changes }) => [
              marked(layout !== "contiguous", layout),
              " ",
              resident !== dtype && marked(true, resident),
              changes > 0 && h("p.remark", `converted ${format.plural(changes, "time")}`),
            ],
          }),
        ),
    found.length > ROWS && h("footer.pager", quiet(`The first ${ROWS}. Search to find the rest.`)),
  );
}

function checkpointsCard(checkpoints) {
  return card(
    "Checkpoints",
    checkpoints.length > 0 && `${format.count(checkpoints.length)} · with any optimiser state`,
    checkpoints.length === 0
      ? empty(
          "sessions",
          "No checkpoints",
          "They are taken as it writes, or with",
          "session.checkpoint()",
        )
      : h(
          "div.tall",
          table(checkpoints.toReversed().slice(0, ROWS), {
            "Name.name.wide": ({ name, automatic, notes, ...checkpoint }) => [
              automatic ? quiet(name) : name,
              [metrics(checkpoint), notes].map((text) => text && h("p.aside.wrap", text)),
            ],
            "Step.number": (checkpoint) => format.count(checkpoint.step),
            "Size.number.spare": (checkpoint) => format.bytes(checkpoint.bytes),
            "Taken.number": (checkpoint) => format.moment(checkpoint.created_at),
          }),
        ),
  );
}
