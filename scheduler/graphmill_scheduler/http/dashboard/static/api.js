// The scheduler's HTTP API. Paths are relative, so that a proxy may serve it under a prefix.

import { isPerTenant, queryString, state } from "./state.js";

const TOKEN = "graphmill-token";
const PATIENCE_MS = 30_000;
const READY_MS = 5000;

export const SCHEDULER = new URL(".", location).href.replace(/\/$/, "");

/** `status` is 0 if nothing answered. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** It lasts as long as the tab, and unlike a cookie goes only where this script sends it. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (secret) => sessionStorage.setItem(TOKEN, secret),
  clear: () => sessionStorage.removeItem(TOKEN),
};

/** For templates: path`jobs/${id}` keeps `id` to one segment. */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

export const get = (route, query = {}) => send("GET", route + queryString(query), addressed());
export const post = (route, body = {}) => send("POST", route, addressed(), JSON.stringify(body));

/** Whose the token is, whatever tenant the address names. */
export const identify = () => send("GET", "identity");

const addressed = () => isPerTenant(state.route.section) && state.route.query.tenant;

/** Why the scheduler is not ready, if it says so. It answers this even with a frozen database. */
export const whyUnready = () =>
  fetch("readyz", { cache: "no-store", signal: AbortSignal.timeout(READY_MS) })
    .then((response) => response.json())
    .then(({ error }) => error)
    .catch(() => null);

async function send(method, route, tenant, body) {
  const headers = { Accept: "application/json" };
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  if (tenant) headers["Graphmill-Tenant"] = encodeURIComponent(tenant);
  let response, reply;
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    response = await fetch(`v1/${route}`, { method, headers, body, signal, cache: "no-store" });
    reply = await response.json();
  } catch ({ name }) {
    const reason = name === "TimeoutError" && (await whyUnready());
    throw new Refusal(0, reason || "the scheduler does not answer");
  }
  if (!response.ok) throw new Refusal(response.status, reply.error);
  return reply;
}
