// Numbers as people read them. A missing one is a dash.

export const NONE = "–";

const significant = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const orNone = (show) => (value) => (value == null ? NONE : show(value));

export const count = orNone((value) => Math.round(value).toLocaleString("en"));

export const number = orNone((value) => {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return value.toExponential(1);
  return (size >= 10_000 ? compact : significant).format(value);
});

export const seconds = orNone((value) => {
  const units = [
    [172_800, 86_400, "d"],
    [7200, 3600, "h"],
    [120, 60, "min"],
    [1, 1, "s"],
  ];
  units.push([1e-3, 1e-3, "ms"], [1e-7, 1e-6, "µs"]);
  const [, size, unit] = units.find(([least]) => value >= least) ?? [0, Infinity, "s"];
  return `${significant.format(value / size)} ${unit}`;
});

export const bytes = orNone((value) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${significant.format(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const percent = (share) =>
  share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;

export const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");

export const moment = orNone((time) => {
  const date = new Date(time * 1000);
  if (date.toDateString() === new Date().toDateString()) return clock(time);
  return `${date.toLocaleDateString("en-GB", { dateStyle: "medium" })}, ${clock(time)}`;
});

export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export const tensor = ({ dtype, shape }) => `${dtype}[${shape.join(", ")}]`;

/** The token that did something. */
export const actor = (by) => by && (by.label ?? by.id);

export const sentence = (words) => words.charAt(0).toUpperCase() + words.slice(1);
