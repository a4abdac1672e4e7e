// The pieces that pages are made of.

import { h } from "./dom.js";
import { NONE } from "./format.js";
import { href, state } from "./state.js";

const TONES = {
  active: "good",
  succeeded: "good",
  built: "good",
  kept: "good",
  running: "busy",
  draining: "warn",
  paused: "warn",
  stopped: "warn",
  drifted: "warn",
  "needs rebuild": "warn",
  cancelling: "warn",
  stalled: "warn",
  silent: "warn",
  unreached: "warn",
  failed: "bad",
  broken: "bad",
};

const ICONS = {
  overview: "M3 12h4l3-7 4 14 3-7h4",
  workers: "M6 6h12v12H6zM10 10h4v4h-4zM9 3v3m6-3v3M9 18v3m6-3v3M3 9h3m-3 6h3m12-6h3m-3 6h3",
  sessions: "M12 4l9 4.5-9 4.5-9-4.5zM3 12.5l9 4.5 9-4.5M3 16.5l9 4.5 9-4.5",
  jobs: "M9 6h11M9 12h11M9 18h11M4 6h1M4 12h1M4 18h1",
  theme: "M20 14a8 8 0 1 1-10-10 7 7 0 0 0 10 10z",
  trouble: "M12 4l9 16H3zM12 10v4M12 17v.1",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: ICONS[name] }));

export const badge = (word) => h("span.badge", { class: TONES[word] }, word);

export const chip = (...content) => h("span.chip", content);

export const quiet = (...content) => h("span.quiet", content);

export const heading = (title, { above, below, actions } = {}) =>
  h(
    "header.heading",
    h("div", above && h("p.above", above), h("h1", title), below && h("p.below", below)),
    h("div.actions", actions),
  );

export const card = (title, aside, ...body) =>
  h(
    "section.card",
    { "aria-label": title },
    h("header", h("h2", title), h("div.aside", aside)),
    body,
  );

export const tile = (label, value, detail, tone) =>
  h(
    "div.tile",
    { class: tone, role: "group", "aria-label": label },
    h("span", label),
    h("strong", value),
    h("small", detail),
  );

export const notice = (tone, title, ...body) =>
  h("div.notice", { class: tone, role: "status" }, h("strong", title), h("p", body));

export const empty = (picture, title, hint, code) =>
  h("div.empty", icon(picture), h("strong", title), h("p", hint), code && h("code", code));

export const facts = (pairs) =>
  h(
    "dl.facts",
    Object.entries(pairs).map(([name, value]) => h("div", h("dt", name), h("dd", value ?? NONE))),
  );

/** `columns` maps a title, with classes as in `"Queued.number"`, to what a row shows there. */
export function table(rows, columns) {
  const cells = (tag, content) =>
    Object.entries(columns).map(([name, show]) => {
      const [title, ...classes] = name.split(".");
      return h(tag, { class: classes.join(" ") }, content(title, show));
    });
  return h(
    "div.scroll",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          cells("th", (title) => title),
        ),
      ),
      h(
        "tbody",
        rows.map((row) =>
          h(
            "tr",
            cells("td", (_, show) => show(row) ?? quiet(NONE)),
          ),
        ),
      ),
    ),
  );
}

export const meter = (share) => h("span.meter", h("i", { style: `width:${100 * share}%` }));

/** Links to the pages on either side of one that `after` selects. */
export function pager(section, next) {
  const { after, ...query } = state.route.query;
  return (
    (after || next) &&
    h(
      "footer.pager",
      after && h("a.button", { href: href(section, query) }, "First page"),
      next && h("a.button", { href: href(section, { ...query, after: next }) }, "Next page"),
    )
  );
}

/** Where an operator has several tenants in view, it says whose the session is. */
export function sessionLink({ tenant, session }) {
  const owner = tenant && state.tenants.length > 1 && quiet(`${tenant} / `);
  return h("a", { href: href(`sessions/${session}`, { tenant }) }, owner, session);
}
