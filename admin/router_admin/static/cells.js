// What several pages show in the same way.

import { count, duration, moment, when } from "./format.js";

const link = (text, path, query) => ({ text, href: `${path}?${new URLSearchParams(query)}` });

export const STATES = { waiting: "Waiting", in_flight: "Running", delayed: "Delayed", dead: "Dead", done: "Done", cancelled: "Cancelled" };

export const groupState = ({ state }) => ({ pill: state, text: state === "dead" ? "dead letters" : state });
export const jobState = ({ state }) => ({ pill: state, text: STATES[state].toLowerCase() });
export const search = (text, q = text) => link(text, "./", { q });
export const batchLink = (name) => name && link(name, "batch", { name });
export const groupLink = ({ pattern, group }, text = `group ${group} on ${pattern}`) => link(text, "group", { pattern, name: group });

// The ids of one server's jobs all begin alike.
export const jobLink = ({ id }) => ({ ...link(`…${id.slice(-10)}`, "job", { id }), label: id });

// A text or a count that leads to some of a group's jobs. A count of 0 leads nowhere.
export const toJobs = ({ pattern, group }, shown, filters) =>
  group && shown ? link(typeof shown === "number" ? count(shown) : shown, "jobs", { pattern, name: group, ...filters }) : shown;

export const WAITS = {
  time: (job, now) => `${job.attempt > 1 ? "its retry" : "its time"}, ${when(job.due_at, now)}`,
  partition_rate: (job, now) => `its partition's rate, ${when(job.due_at, now)}`,
  resume: () => "its group, which is paused",
  batch: (job) => `the batch ${job.after}`,
  partition: () => "earlier jobs of its partition",
  key: () => "a running job with its key",
  concurrency: () => "the group's limit on concurrency",
  rate: () => "the group's rate",
  failing: () => "its turn, which many failures have slowed",
  worker: () => "a worker, and the group has none",
  turn: () => "its turn at a worker",
};

export const waitsFor = (job, now) => job.waits.map((cause) => WAITS[cause](job, now)).join("; ");
export const runTime = (job) => duration(job.running_for) + (job.is_reclaimed ? " since its worker reconnected" : "");

// The one thing to know about a job in its state.
function note(job, now) {
  if (job.waits.length) return `Waits for ${waitsFor(job, now)}${job.reason ? `. Last failure: ${job.reason}` : ""}`;
  if (job.running_for != null) return [`On ${job.worker} for ${runTime(job)}`, job.progress].filter(Boolean).join(": ");
  return job.state === "done" ? `By ${job.worker ?? "a worker"}` : job.reason;
}

export const jobRow = (now) => (job) => [
  jobLink(job), jobState(job), note(job, now), job.queue, job.key, job.partition, job.attempt, when(job.finished_at ?? job.published_at, now),
];

function lastJob({ job }, states) {
  if (!job) return null;
  return states?.[job] ? { ...jobState({ state: states[job] }), href: `job?id=${job}` } : states ? "not remembered" : "unknown";
}

export const scheduleRow = (now, states) => (row) => [
  search(row.queue), row.name, lastJob(row, states), row.problem ?? (row.late > 5 ? `${duration(row.late)} late` : null),
  row.cron ? `${row.cron} ${row.timezone}` : `every ${duration(row.every, true)}`, moment(row.last_at, now), moment(row.next_at, now),
];

export function command(status, ...words) {
  const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
  return ["routerctl", ...(status.address ? ["--server", status.address] : []), ...words].map(quote).join(" ");
}
