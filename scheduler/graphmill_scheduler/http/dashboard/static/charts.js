// Line charts. The lines are SVG, stretched to fit; the labels are HTML, so they never stretch.

import { h } from "./dom.js";
import * as format from "./format.js";
import { redraw } from "./state.js";

/** The chart that the pointer is over, and how far across. */
let pointer = null;

/**
 * Each of `series` has a `label`, a `tone`, and `values` at `xs`, where null leaves a gap.
 * `x` has the axis's `ticks`, its `range`, `show` for one value, and any `marks`; `y` has `show`, the
 * `least` top that it may have, and `floating` if it need not reach zero.
 */
export function chart({ name, xs, series, x, y, blank }) {
  const values = series.flatMap((line) => line.values).filter((value) => value != null);
  const yTicks = axis(values, y);
  const across = scale(...x.range);
  const up = scale(yTicks[0], yTicks.at(-1));
  const at = pointer?.name === name ? nearest(xs.map(across), pointer.across) : -1;

  function onpointermove({ currentTarget, clientX }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    pointer = { name, across: (100 * (clientX - left)) / width };
    redraw();
  }
  function onpointerleave() {
    pointer = null;
    redraw();
  }
  return h(
    "div.chart",
    h(
      "div.plot",
      { role: "img", "aria-label": `${name} chart`, onpointermove, onpointerleave },
      yTicks.map((tick) =>
        h("div.rule", { style: `bottom:${up(tick)}%` }, h("span", y.show(tick))),
      ),
      x.ticks.map((tick) => h("span.tick", { style: `left:${across(tick)}%` }, x.label(tick))),
      (x.marks ?? []).map(({ at, label }) =>
        h(
          "div.mark",
          { style: `left:${across(at)}%`, class: across(at) > 50 && "flipped" },
          h("span", label),
        ),
      ),
      h(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        series.toReversed().map((line) => draw(line, xs.map(across), up)),
      ),
      values.length === 0 && h("p.blank", blank),
      at >= 0 && readout(series, at, across(xs[at]), up, x.show(xs[at]), y.show),
    ),
  );
}

export const legend = (series) =>
  h(
    "span.legend",
    series.map(({ label, tone }) => h("span", { class: tone }, h("i"), label)),
  );

/** About four round values that cover the range. */
export function ticks(low, high, least = 0) {
  const rough = Math.max((high - low) / 4, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.floor(low / step);
  const length = Math.max(2, Math.ceil(high / step) - first + 1);
  return Array.from({ length }, (_, index) => (first + index) * step);
}

function axis(values, { least = 0, floating }) {
  const low = floating && values.length ? Math.min(...values) : 0;
  const high = Math.max(low, ...values);
  const span = Math.max(high - low, least, Math.abs(high) / 50) || 1;
  return ticks(low, low + span);
}

const scale = (low, high) => (value) => (100 * (value - low)) / (high - low || 1);

function nearest(places, target) {
  const distances = places.map((place) => Math.abs(place - target));
  return distances.indexOf(Math.min(...distances));
}

function draw({ values, tone, filled }, places, up) {
  const runs = [[]];
  values.forEach((value, index) => {
    // A lesser line that rests at zero is left out, so that no failures means no red.
    const resting = !filled && !value && !values[index - 1] && !values[index + 1];
    if (value == null || resting) runs.push([]);
    else runs.at(-1).push([places[index].toFixed(2), (100 - up(value)).toFixed(2)]);
  });
  const drawn = runs.filter((run) => run.length);
  // The last, empty stroke makes a lone point show as a dot.
  const line = drawn.map((run) => `M${run.join("L")}h0`);
  const area = drawn.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`);
  return [
    filled && h("path.area", { class: tone, d: area.join("") }),
    h("path.line", { class: tone, d: line.join("") }),
  ];
}

function readout(series, at, left, up, title, show) {
  return h(
    "div.cursor",
    { style: `left:${left}%`, class: left > 50 && "flipped" },
    series.map(
      ({ values, tone }) =>
        values[at] != null && h("i.dot", { class: tone, style: `bottom:${up(values[at])}%` }),
    ),
    h(
      "div.readout",
      h("b", title),
      series.map(({ label, tone, values }) =>
        h(
          "div",
          { class: tone },
          h("i"),
          label,
          h("b", values[at] == null ? format.NONE : show(values[at])),
        ),
      ),
    ),
  );
}
