// A list of one group's jobs.

import { STATES, groupLink, toJobs } from "./cells.js";
import { $, drawTabs, drawValue } from "./dom.js";
import { count } from "./format.js";
import { ask, poll } from "./page.js";
import { listJobs, steps } from "./steps.js";
import { given } from "./view.js";

const pick = (...names) => Object.fromEntries(names.map((name) => [name, given.get(name) ?? ""]));
const which = pick("pattern", "name"), state = Object.hasOwn(STATES, given.get("state")) ? given.get("state") : "";
const filters = { ...pick("partition", "cause", "waits"), queue: given.get("queue")?.trim() ?? "" };
const narrowing = Object.fromEntries(Object.entries(filters).filter(([, value]) => value));
let now;

async function* read() {
  for (const each of state ? [state] : ["dead", "in_flight", "delayed", "waiting", "cancelled", "done"]) {
    yield* steps("jobs", { ...which, ...filters, state: each });
  }
}

const showList = listJobs(read, () => now);

// The group's counts are of all its jobs, so a list that is narrowed does not show them.
function draw(status, { data: group, why }) {
  if (!group) return why;
  const counts = Object.keys(narrowing).length ? {} : { ...group, waiting: group.waiting + group.held_back };
  now = status.time;
  drawValue($("#name"), groupLink(group));
  drawTabs(Object.entries({ "": "All", ...STATES }).map(([each, name]) => [
    toJobs(group, each in counts && each !== "cancelled" ? `${name} ${count(counts[each])}` : name, { ...narrowing, state: each }), each === state,
  ]));
  showList();
}

for (const [name, value] of Object.entries({ ...which, ...filters, state })) $("#narrow").elements[name].value = value;
poll({ title: `Jobs of ${which.name} on ${which.pattern}`, more: () => ask("group", which), draw });
