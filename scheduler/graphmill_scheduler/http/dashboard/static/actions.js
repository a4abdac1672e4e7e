// Buttons that change something.

import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { refresh, state } from "./state.js";

/** `perform` may set `state.outcome`, where the page would not otherwise show what it did. */
export function action(label, perform, { danger } = {}) {
  async function onclick({ currentTarget: button }) {
    button.disabled = true;
    state.outcome = null;
    await perform().catch((error) => {
      state.outcome = ["bad", "That did not work", sentence(error.message)];
    });
    button.disabled = false;
    button.focus();
    refresh();
  }
  return h("button", { type: "button", class: danger && "danger", onclick }, label);
}

/** It asks first, and the answer applies to what was under the pointer then. */
export const guardedAction = (label, perform, asking) =>
  action(label, async () => (await confirmed(label, asking)) && perform(), asking);

// An answer given on another page could act in another tenant.
addEventListener("hashchange", () => document.getElementById("dialog").close("no"));

export function confirmed(label, { question, detail, danger }) {
  const dialog = document.getElementById("dialog");
  const answer = (value) => () => dialog.close(value);
  patch(dialog, [
    h("h2", { id: "question" }, question),
    h("p", detail),
    h(
      "div.actions",
      h("button", { onclick: answer("no") }, "Go back"),
      h("button.primary", { class: danger && "danger", onclick: answer("yes") }, label),
    ),
  ]);
  dialog.returnValue = "no";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}
