// The page of one group.

import { groupLink, groupState, jobRow, search, toJobs } from "./cells.js";
import { $, drawChart, drawList, drawTable, drawValue, setText } from "./dom.js";
import { count, duration, rate, size, span, start } from "./format.js";
import { ask, poll } from "./page.js";
import { counter } from "./steps.js";
import { given } from "./view.js";

const MOST_ROWS = 10;
const LIMITS = { partition: "their partitions", batch: "a batch", key: "their keys", concurrency: "the concurrency", rate: "the rate" };
const which = { pattern: given.get("pattern") ?? "", name: given.get("name") ?? "" };
const title = `Group ${which.name} on ${which.pattern}`;
const shownOf = (rows, total) => (rows.length < total ? `${count(rows.length)} of ${count(total)}` : count(total));
const jobs = (shown, filters) => toJobs({ pattern: which.pattern, group: which.name }, shown, filters);
const sum = (rows) => rows.reduce((total, row) => total + row[1], 0);

const countPartitions = counter("partitions", which, (rows) => {
  drawTable("partitions", rows.slice(0, MOST_ROWS).map(([partition, n]) => [partition, jobs(n, { partition })]));
});

const countDeaths = counter("deaths", which, (rows) => {
  const others = sum(rows.slice(MOST_ROWS));
  drawTable("deaths", [
    ...rows.slice(0, MOST_ROWS).map(([cause, n, reason]) => [cause || "no reason", cause ? jobs(n, { state: "dead", cause }) : n, reason === cause ? null : reason]),
    ...(others ? [["other causes", jobs(others, { state: "dead" }), null]] : []),
  ]);
});

function drawCounts(group, since) {
  const held = Object.entries(group.held_by).filter(([, n]) => n);
  drawList($("#counts"), [
    ["Waiting for a worker", jobs(group.waiting, { state: "waiting" })],
    ...held.map(([waits, n]) => [`Held back by ${LIMITS[waits]}`, jobs(n, { state: "waiting", waits })]),
    ["Running", jobs(group.in_flight, { state: "in_flight" })], ["Delayed", jobs(group.delayed, { state: "delayed" })],
    ["Dead", jobs(group.dead, { state: "dead" })], [`Done since ${since}`, jobs(count(group.acked), { state: "done" })],
    [`Cancelled since ${since}`, jobs(count(group.cancelled), { state: "cancelled" })],
    [`Expired since ${since}`, jobs(group.expired, { state: "cancelled", cause: "expired" })],
    ["Oldest", duration(group.oldest)], ["Size", size(group.bytes)],
  ]);
}

function drawPolicy(policy) {
  const exact = (seconds) => duration(seconds, true), limit = (value) => (value ? rate(value) : "no limit");
  drawList($("#policy"), [
    ["Retries", policy.retries], ["Backoff", policy.backoff.map(exact).join(", ")],
    ["Rate", limit(policy.rate)], ["Concurrency", policy.concurrency ?? "no limit"],
    ["At once for each partition", policy.per_partition], ["Rate for each partition", limit(policy.partition_rate)],
    ["Keeps finished jobs", policy.keep ? `${exact(policy.keep)}${policy.keep_payloads ? ", with payloads" : ""}` : "no"],
    ["Expires", policy.expires ? `after ${exact(policy.expires)} with no member` : "never"],
    ...(policy.into ? [["Its new jobs go to", groupLink({ pattern: policy.into, group: which.name })]] : []),
  ]);
}

// An app's group has the app's name, and each of its queues is one task.
function drawQueues(group) {
  const prefix = group.pattern.slice(0, -1), isApp = group.pattern.startsWith(`${group.group}.`) && group.pattern.endsWith(".>");
  for (const heading of [$("#by-queue"), $("#queues th")]) setText(heading, isApp ? "Task" : "Queue");
  $("#by-queue").closest("section").hidden = !/[*>]/.test(group.pattern);
  drawTable("queues", group.queues.map(({ queue, done, failed, died, seconds, longest }) => [
    queue ? jobs(isApp ? queue.slice(prefix.length) : queue, { queue }) : "all others",
    jobs(done, { state: "done", queue }), failed, jobs(died, { state: "dead", queue }), span(seconds / (done + failed || 1)), span(longest),
  ]));
}

function draw(status, { data: group, why }) {
  if (!group) return why;
  const since = start(status), totals = { backlog: null, published: group.published, done: group.acked };
  setText($("#name"), title);
  drawValue($("#state"), groupState(group));
  for (const element of document.querySelectorAll(".since")) setText(element, `since ${since}`);
  for (const [name, total] of Object.entries(totals)) drawChart(name, group.history[name], group.history.step, total, since);
  drawCounts(group, since);
  drawPolicy(group.policy);
  drawQueues(group);
  setText($("#running-count"), shownOf(group.running, group.in_flight));
  drawTable("running", group.running.map(jobRow(status.time)));
  setText($("#members-count"), shownOf(group.member_rows, group.members));
  drawTable("members", group.member_rows.map((member) => [
    member.peer ? search(member.name) : member.name, { pill: member.hung_for ? "hung" : "ok" },
    member.process, member.peer, member.account, member.holding, member.window,
  ]));
  const others = group.failed - sum(group.failures);
  drawTable("failures", [
    ...group.failures.map(([cause, n]) => [cause || "no reason", cause ? jobs(n, { cause }) : n]), ...(others > 0 ? [["other causes", others]] : []),
  ]);
  countDeaths(group.dead);
  countPartitions(group.backlog);
}

poll({ title, more: () => ask("group", which), draw });
