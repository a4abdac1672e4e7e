// What every page shares: where the visitor is, and who.

const DEFAULT_TENANT = "default";

export const state = {
  route: null,
  identity: null,
  /** Empty unless the visitor is an operator. */
  tenants: [],
  outages: { services: [], silent: [], unreached: [] },
  live: true,
  /** What the latest button has to report: a notice's tone, title and text. */
  outcome: null,
};

/** By tenant and section, the query with which each list was last shown. */
const lists = new Map();

/** `#/jobs/1f?tenant=lab` has the section `jobs`, the name `1f` and a query. */
export function readRoute() {
  const [path, search] = location.hash.slice(2).split("?");
  const [section, name] = path.split("/");
  const query = Object.fromEntries(new URLSearchParams(search));
  return { section: section || "overview", name, query };
}

export function queryString(fields) {
  const given = Object.entries(fields).filter(([, value]) => value);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** Sessions and jobs are shown a tenant at a time; the other pages show all that the token may. */
export const isPerTenant = (path) => /^(sessions|jobs)/.test(path);

export const isOperator = () => state.identity.role === "operator";

/** An operator's is in the address, on every page, so that it lasts from one to the next. */
export const chosenTenant = () =>
  (isOperator() && state.route.query.tenant) || state.identity.tenant;

/** A link names its tenant, so that it leads to the same place when it is sent to an operator. */
export function href(path, { tenant = chosenTenant(), ...query } = {}) {
  const isOwn = tenant === state.identity.tenant;
  const implied = isOwn && (tenant === DEFAULT_TENANT || !isPerTenant(path));
  return `#/${path}${queryString({ ...query, tenant: !implied && tenant })}`;
}

export function rememberList({ section, name, query }) {
  if (!name) lists.set(`${chosenTenant()}/${section}`, query);
}

/** The way from an item back to its list, with the filters and the page that it had. */
export const backTo = (section) => href(section, lists.get(`${chosenTenant()}/${section}`));

/** Unlike setting `location.hash`, it has changed `state.route` by the time that it returns. */
export function go(address, { replace } = {}) {
  const stays = replace || address === location.hash;
  history[stays ? "replaceState" : "pushState"](null, "", address);
  dispatchEvent(new Event("hashchange"));
}

/** Draws the page again from the data that it has. */
export const redraw = () => dispatchEvent(new Event("redraw"));

/** Fetches the page's data again. */
export const refresh = () => dispatchEvent(new Event("refresh"));
