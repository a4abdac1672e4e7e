// Keeps the page that the address names loaded and drawn.
// A page is a module with `load(route)`, which fetches its data, and `view(data, route)`.

import { Refusal, get, identify, token, whyUnready } from "./api.js";
import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { frame, restoreTheme, signIn, startAfresh } from "./frame.js";
import { outageNotices } from "./outages.js";
import * as job from "./pages/job.js";
import * as jobs from "./pages/jobs.js";
import * as overview from "./pages/overview.js";
import * as session from "./pages/session.js";
import * as sessions from "./pages/sessions.js";
import * as workers from "./pages/workers.js";
import { empty, notice } from "./parts.js";
import { chosenTenant, isOperator, isPerTenant, readRoute, rememberList, state } from "./state.js";

const LISTS = new Map(Object.entries({ overview, workers, sessions, jobs }));
const ITEMS = new Map(Object.entries({ sessions: session, jobs: job }));
const REFRESH_MS = 2000;
const OVERDUE_MS = 5000;

let page, data, failure, timer;
/** Why the reply that is awaited is late. */
let overdue;
let turn = 0;

function navigate() {
  const before = page;
  state.route = readRoute();
  state.outcome = failure = data = null;
  const { section, name } = state.route;
  page = (name ? ITEMS : LISTS).get(section);
  document.title = `${name || sentence(section)} · Graphmill`;
  if (page !== before) scrollTo(0, 0);
  draw();
  load();
}

async function load() {
  const [mine, started] = [++turn, performance.now()];
  clearTimeout(timer);
  const watch = setTimeout(() => explainDelay(mine), OVERDUE_MS);
  const outcome = await fetchPage().then(
    (value) => ({ value }),
    (error) => ({ error }),
  );
  clearTimeout(watch);
  if (mine !== turn) return;
  [failure, overdue] = [outcome.error, null];
  if (!failure || !isOutage(failure)) data = outcome.value;
  if (!failure) rememberList(state.route);
  // A slow query is repeated seldom, so that open tabs never weigh on a busy database.
  const pause = Math.max(REFRESH_MS, failure ? 0 : 5 * (performance.now() - started));
  if (state.live && !needsToken()) timer = setTimeout(() => document.hidden || load(), pause);
  draw();
}

async function explainDelay(mine) {
  if (mine !== turn) return;
  overdue ??= failure?.status === 0 ? failure.message : "the scheduler is slow to answer";
  draw();
  const reason = await whyUnready();
  if (reason && overdue) overdue = reason;
  draw();
}

async function fetchPage() {
  try {
    state.identity ??= await identify();
    if (!page) throw new Refusal(404, "the dashboard has no page at this address");
    const [value] = await Promise.all([
      page.load(state.route),
      get("outages").then((outages) => (state.outages = outages)),
      isOperator() && get("tenants").then(({ tenants }) => (state.tenants = tenants)),
    ]);
    return value;
  } catch (error) {
    // The token was revoked, or it may not see this tenant. Only the first needs a new one.
    if (error.status === 401 && state.identity && (await isRevoked())) startAfresh();
    throw error;
  }
}

function isRevoked() {
  return identify().then(
    () => false,
    ({ status }) => status === 401,
  );
}

const needsToken = () => !state.identity && failure?.status === 401;
const isOutage = ({ status }) => status === 0 || status >= 500;

function draw() {
  const root = document.getElementById("app");
  if (needsToken()) patch(root, signIn(token.get() && failure.message));
  else if (!state.identity) patch(root, h("main", content()));
  else patch(root, frame(content(), overdue || (failure && isOutage(failure))));
}

function content() {
  const problem = overdue ?? failure?.message;
  if (!data) return failure ? trouble() : h("p.loading", sentence(problem ?? "loading…"));
  return [
    h(
      "div.notices",
      problem && notice("bad", sentence(problem), "What you see may be out of date."),
      outageNotices(),
      state.outcome && notice(...state.outcome),
    ),
    h("div.page", { key: location.hash }, page.view(data, state.route)),
  ];
}

function trouble() {
  const titles = { 400: "That cannot be looked up", 401: "Not allowed", 404: "Not found" };
  const title = titles[failure.status] ?? "This page cannot be loaded";
  const isLookup = failure.status === 404 && page && isPerTenant(state.route.section);
  // An operator's job was sought in every tenant.
  const isWide = page === job && isOperator();
  const words = failure.message + (isLookup && !isWide ? ` in the tenant ${chosenTenant()}` : "");
  return h("div.card", { role: "alert" }, empty("trouble", title, sentence(words)));
}

addEventListener("hashchange", navigate);
addEventListener("refresh", load);
addEventListener("redraw", draw);
// The browser may have kept this page whole since before someone else signed in.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
document.addEventListener("visibilitychange", () => state.live && !document.hidden && load());
restoreTheme();
navigate();
