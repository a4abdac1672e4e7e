// How a session's training is going: its progress, its curves and its evaluations.

import { chart, ticks } from "./charts.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { badge, card, empty, meter, table, tile } from "./parts.js";

const ROWS = 200;
const UPDATES = { lr: "learning rate", gradient_norm: "gradient norm" };

const score = (value) => (value == null ? "not finite" : format.number(value));

export const metrics = (record) =>
  Object.entries(record.metrics ?? {})
    .map(([name, value]) => `${name} ${score(value)}`)
    .join(", ");

/** The latest best of each name is the one that its checkpoint holds. */
function kept(evaluations) {
  const best = evaluations.filter((found) => found.best);
  return [...new Map(best.map((found) => [found.name, found])).values()];
}

export function progress(session, graphs, evaluations) {
  const busy = session.queued + session.running > 0;
  const tiles = [
    ...graphs
      .filter((graph) => graph.options.optimizer && graph.submitted)
      .map(({ name, steps, submitted }) =>
        tile(
          `Steps of ${name}`,
          `${format.count(steps)} of ${format.count(submitted)}`,
          busy || steps === submitted ? meter(steps / submitted) : "the rest failed or were cancelled",
        ),
      ),
    ...kept(evaluations).map((found) =>
      tile(`Checkpoint ${found.name}`, `step ${format.count(found.step)}`, metrics(found)),
    ),
  ];
  return tiles.length > 0 && h("div.tiles", tiles);
}

export function curves(summaries, graphs) {
  const cards = summaries.flatMap(({ graph, curves, updates, ...thinning }) => [
    ...curves.map((curve) => curveCard(graph, curve, thinning)),
    ...updates.map((curve) => curveCard(graph, { ...curve, name: UPDATES[curve.name] }, thinning)),
  ]);
  if (cards.length) return h("div.grid.halves", cards);
  return (
    graphs.some((graph) => graph.options.optimizer) &&
    card(
      "Loss",
      null,
      empty(
        "overview",
        "No curve yet",
        "A graph's curves are its summary outputs, as in",
        'session.add_graph(..., summary="loss")',
      ),
    )
  );
}

function curveCard(graph, { name: label, steps, values }, { stride, restores }) {
  const name = `${graph} · ${label}`;
  const range = [steps[0], Math.max(steps.at(-1), steps[0] + 1)];
  const within = (step) => step >= range[0] && step <= range[1];
  const x = {
    range,
    ticks: ticks(...range, 1).filter(within),
    label: format.number,
    show: (step) => `step ${format.count(step)}`,
    marks: Object.entries(restores)
      .map(([step, checkpoint]) => ({ at: Number(step), label: `restored ${checkpoint}` }))
      .filter(({ at }) => within(at)),
  };
  const last = values.at(-1);
  const aside = [
    h(last == null ? "b.problem" : "b", score(last)),
    ` at step ${format.count(steps.at(-1))}`,
    stride > 1 && ` · 1 step in ${stride}`,
  ];
  const series = [{ label, values, tone: "hue0", filled: true }];
  const y = { show: format.number, floating: true };
  return card(name, aside, chart({ name, xs: steps, series, x, y, blank: "No value is finite" }));
}

export function evaluationsCard(evaluations) {
  const best = kept(evaluations);
  return (
    evaluations.length > 0 &&
    card(
      "Evaluations",
      format.count(evaluations.length),
      h(
        "div.tall",
        table(evaluations.toReversed().slice(0, ROWS), {
          Step: (found) => format.count(found.step),
          "Metrics.name": metrics,
          "Checkpoint.name": (found) =>
            best.includes(found) ? [found.name, " ", badge("kept")] : null,
          "Ended.number.minor": (found) => format.moment(found.time),
        }),
      ),
    )
  );
}
