// The page of one batch.

import { command, jobRow } from "./cells.js";
import { $, drawTable, drawTabs, setText } from "./dom.js";
import { count } from "./format.js";
import { ask, poll } from "./page.js";
import { listJobs, steps } from "./steps.js";
import { given } from "./view.js";

const PARTS = ["done", "dead", "cancelled", "unfinished"];
const name = (given.get("name") ?? "").trim(), wanted = given.get("state") ?? "";
const isWanted = ({ state }) => ["", PARTS.includes(state) ? state : "unfinished"].includes(wanted);
let now;

async function* read() {
  for await (const { jobs } of steps("batch-jobs", { name })) yield { jobs: jobs.filter(isWanted) };
}

const showList = listJobs(read, () => now);

function draw(status, { data: batch, why }) {
  if (!batch) return why;
  const total = PARTS.reduce((sum, part) => sum + batch[part], 0);
  if (!total && !batch.steps.length) return `No batch ${name} is known. One that has ended is remembered for a day at most.`;
  now = status.time;
  setText($("#name"), `Batch ${name}`);
  setText($("#progress"), `${count(total - batch.unfinished)} of ${count(total)} jobs have ended`);
  for (const part of PARTS) $(`.meter .${part}`).style.width = batch[part] ? `max(3px, ${(100 * batch[part]) / total}%)` : 0;
  drawTabs([["", total], ...PARTS.map((part) => [part, batch[part]])].map(([state, jobs]) => [
    { text: `${state ? state[0].toUpperCase() + state.slice(1) : "All"} ${count(jobs)}`, href: `batch?${new URLSearchParams({ name, state })}` }, state === wanted,
  ]));
  $("#cancel").hidden = !batch.unfinished;
  setText($("#cancel code"), command(status, "cancel", `--batch=${name}`, "--running"));
  setText($("#steps-count"), batch.has_more ? `the first ${count(batch.steps.length)}` : "");
  drawTable("steps", batch.steps.map(jobRow(now)));
  showList();
}

poll({ title: `Batch ${name}`, more: () => ask("batch", { name }), draw });
