import { get } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, empty, heading, pager, sessionLink, table } from "../parts.js";
import { chosenTenant } from "../state.js";

export const load = ({ query }) => get("sessions", { after: query.after, limit: 100 });

export const badges = (session) => [
  badge(session.paused ? "paused" : session.state),
  session.stopped && badge("stopped"),
  session.broken && badge("broken"),
  session.drift && badge("drifted"),
];

export function view({ sessions, next }) {
  return [
    heading("Sessions", { below: `The tenant ${chosenTenant()}` }),
    h(
      "div.card",
      sessions.length === 0
        ? empty(
            "sessions",
            "No sessions here",
            "One appears as soon as a client opens it.",
            'graphmill.connect().session("demo")',
          )
        : table(sessions, {
            "Session.name": ({ name }) => sessionLink({ session: name }),
            "State.wrap": badges,
            "Device.name.minor": (session) => session.options.device ?? "any",
            "Queued.number": (session) => format.count(session.queued),
            "Running.number.minor": (session) => format.count(session.running),
            "Writes.number.minor": (session) => format.count(session.version),
            "Unsaved.number.minor": (session) => format.count(session.unsaved),
            "Created by.name.extra": (session) => format.actor(session.created_by),
            "Created.number.extra": (session) => format.moment(session.created_at),
          }),
      pager("sessions", next),
    ),
  ];
}
