// What surrounds every page, and the sign-in form.

import { token } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { icon } from "./parts.js";
import { backTo, chosenTenant, href, isPerTenant, refresh, state } from "./state.js";

const THEME = "graphmill-theme";
const SECTIONS = ["overview", "workers", "sessions", "jobs"];

const brand = () => h("span.brand", h("img", { src: "static/logo.svg", alt: "" }), "Graphmill");

export function frame(content, offline) {
  const { route, identity, live } = state;
  function link(section) {
    const isCurrent = section === route.section;
    const address = isCurrent && route.name ? backTo(section) : href(section);
    const props = { href: address, "aria-current": isCurrent && "page" };
    return h("a", props, icon(section), sentence(section));
  }
  const [mood, word] = offline ? ["bad", "Offline"] : live ? ["good", "Live"] : ["warn", "Frozen"];
  return h(
    "div.frame",
    h(
      "header.top",
      h("a", { href: href("overview") }, brand()),
      h("nav", SECTIONS.map(link)),
      h(
        "div.tools",
        tenantMenu(),
        h(
          "button.plain.pulse",
          { class: mood, title: live ? "Stop refreshing" : "Refresh again", onclick: toggleLive },
          h("i"),
          word,
        ),
        h(
          "button.plain",
          { "aria-label": "Switch between light and dark", onclick: toggleTheme },
          icon("theme"),
        ),
        identity.tokens &&
          h("span.who", identity.role === "operator" ? "operator" : identity.tenant),
        identity.tokens && h("button", { onclick: signOut }, "Sign out"),
      ),
    ),
    h("main", content),
  );
}

export function signIn(problem) {
  function onsubmit(event) {
    event.preventDefault();
    token.set(event.target.elements.token.value.trim());
    refresh();
  }
  return h(
    "form.card.door",
    { onsubmit },
    brand(),
    h("h1", "Sign in"),
    h("p", "A client's token shows its own tenant. An operator's shows the whole fleet."),
    h(
      "label",
      "Token",
      h("input", {
        name: "token",
        type: "password",
        pattern: " *[!-~][ -~]*",
        required: true,
        autofocus: true,
        autocomplete: "current-password",
      }),
    ),
    problem && h("p.problem", { role: "alert" }, `${sentence(problem)}.`),
    h("button.primary", "Sign in"),
  );
}

export function restoreTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
}

function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  if ((localStorage.getItem(THEME) ?? system) !== system) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, system === "dark" ? "light" : "dark");
  restoreTheme();
}

function toggleLive() {
  state.live = !state.live;
  refresh();
}

function signOut() {
  token.clear();
  startAfresh();
}

/** Only a new document is sure to hold nothing of what the last token was shown. */
export function startAfresh() {
  history.replaceState(null, "", location.pathname);
  location.reload();
}

function tenantMenu() {
  const { route, identity, tenants } = state;
  const shown = chosenTenant();
  const names = [...new Set([identity.tenant, shown, ...tenants.map(({ name }) => name)])].sort();
  if (!tenants.length || names.length < 2 || !isPerTenant(route.section)) return null;
  function onchange({ target }) {
    location.hash = href(route.section, { tenant: target.value });
  }
  return h(
    "label.inline",
    h("span", "Tenant"),
    h(
      "select",
      { key: names.join(), "aria-label": "Tenant", value: shown, onchange },
      names.map((n) => h("option", n)),
    ),
  );
}
