// The page of one job, with a card for each group that has or remembers it.

import { batchLink, command, groupLink, jobState, runTime, toJobs, waitsFor } from "./cells.js";
import { $, drawEach, drawList, drawValue, setText } from "./dom.js";
import { moment, span } from "./format.js";
import { ask, poll } from "./page.js";
import { given } from "./view.js";

const id = (given.get("id") ?? "").trim().toLowerCase();
const WITHHELD = "Its traceback could quote a payload, so only an account that may read this group's jobs is shown it.";

// Each event has a tone, a title, a time, a text and a traceback.
function timeline(job, now) {
  const failures = job.failures ?? [], on = (worker) => (worker ? ` on ${worker}` : "");
  const events = [["", "Published", job.published_at]];
  if (job.failed > failures.length) events.push(["", `${job.failed - failures.length} earlier failures are not remembered`]);
  for (const { attempt, worker, at, reason, traceback } of failures) {
    events.push(["trouble", `Attempt ${attempt} failed${on(worker)}`, at, reason, traceback === false ? WITHHELD : traceback]);
  }
  const ran = job.started_at ? `It ran for ${span(job.finished_at - job.started_at)}.` : "";
  events.push({
    in_flight: () => ["in_flight", `Attempt ${job.attempt} is running${on(job.worker)}`, job.started_at, job.progress],
    done: () => ["done", `Attempt ${job.attempt} was done${on(job.worker)}`, job.finished_at, ran],
    dead: () => ["dead", "It became a dead letter", job.finished_at, failures.length ? "" : job.reason],
    cancelled: () => ["", job.reason === "expired" ? "It expired" : "It was cancelled", job.finished_at, ["expired", "cancelled"].includes(job.reason) ? "" : job.reason],
  }[job.state]?.() ?? ["", `Attempt ${job.attempt} waits for ${waitsFor(job, now)}`]);
  return events;
}

function commands(job, status) {
  const retry = command(status, "retry", id);
  if (job.is_orphan) return [["Once its group is there again, to run it", command(status, "dead", "--requeue", "--id", id)]];
  if (job.state === "in_flight") return [["To stop it", command(status, "cancel", id, "--running")]];
  if (job.finished_at) return job.state === "dead" || job.has_payload ? [["To run it again", retry]] : [];
  return [...(job.waits.includes("time") ? [["To run it now", retry]] : []), ["To cancel it", command(status, "cancel", id)]];
}

function drawPlace(card, job, status) {
  const now = status.time;
  drawValue($("h2", card), job.is_orphan ? `group ${job.group} on ${job.pattern}, which has been deleted` : groupLink(job));
  drawValue($(".title > span", card), jobState(job));
  drawEach($("ol", card), "#event", timeline(job, now), (item, [tone, title, at, text, traceback]) => {
    item.className = tone;
    [title, moment(at, now), text, traceback].forEach((value, i) => setText(item.children[i], value ?? ""));
  });
  const narrowed = (name) => (job.is_orphan ? job[name] : toJobs(job, job[name], { [name]: job[name] }));
  drawList($("dl", card), [
    ["Queue", narrowed("queue")], ["Key", job.key], ["Partition", narrowed("partition")], ["Batch", batchLink(job.batch)],
    ["After", batchLink(job.after)], ["Priority", job.priority], ["Due", moment(job.due_at, now)],
    ["Expires", job.finished_at ? null : moment(job.expires_at, now)], ["Running for", job.running_for != null && runTime(job)],
  ].filter(([, value]) => value));
  drawEach($(".commands", card), "#command", commands(job, status), (line, texts) => texts.forEach((text, i) => setText(line.children[i], text)));
}

function draw(status, { data, why, code }) {
  if (!data) return code === 400 ? `"${id}" is not a job's id, which has 32 hexadecimal digits. To find a job by its key, use the search box.` : why;
  if (!data.jobs.length) return `No group has or remembers the job ${id}. The router cannot tell whether it was purged, has been forgotten, or never was.`;
  setText($("#name"), `Job ${id}`);
  drawEach($("#places"), "#place", data.jobs, (card, job) => drawPlace(card, job, status));
}

poll({ title: `Job ${id}`, more: () => ask("job", { id }), draw });
