// The first page. With a search, it shows only what matches.

import { batchLink, command, groupLink, groupState, jobRow, scheduleRow, toJobs } from "./cells.js";
import { $, drawChart, drawList, drawPager, drawTable, drawValue, setText } from "./dom.js";
import { count, duration, setting, size, start, words } from "./format.js";
import { ask, poll } from "./page.js";
import { changeView, turnPages, view } from "./view.js";

const STATES = { a: "active", s: "stalled", c: "closing", ".": "free" };
const MAX_CELLS = 20000;

function drawMeter(name, used, limit, isFull = false) {
  const meter = $(`[data-meter="${name}"]`);
  const share = limit ? used / limit : 0;
  meter.className = isFull ? "full" : "";
  $("i", meter).style.width = used ? `max(3px, ${100 * share}%)` : 0;
  setText($("span", meter), `${size(used)} of ${size(limit)}`);
}

function drawStore(store) {
  // On a small disk, the disk is the limit.
  drawMeter("store", store.used_bytes, Math.min(store.limit_bytes, store.used_bytes + store.disk_free_bytes), store.is_full);
  const seconds = store.recent_commit_seconds;
  const speed = seconds === null ? "" : ` · commits take ${count(+(seconds * 1000).toPrecision(2))} ms`;
  setText($("#store"), `${store.location ?? "none"}${speed}`);
}

function drawSlots(slots) {
  const map = $("#map");
  const summary = `${count(slots.used)} of ${count(slots.total)} in use, ${count(slots.stalled)} stalled`;
  setText($("#slot-count"), view.q ? `${count(slots.matching)} found` : summary);
  map.ariaLabel = `Slot map: ${summary}`;
  map.className = slots.total <= 128 ? "few" : slots.total > 2048 ? "many" : "";
  if (map.drawn !== slots.map) {
    const cells = [...map.children];
    const marks = slots.map.slice(0, MAX_CELLS);
    cells.splice(marks.length).forEach((cell) => cell.remove());
    [...marks].forEach((mark, slot) => {
      if (map.drawn?.[slot] === mark) return;
      const cell = cells[slot] ?? map.appendChild(document.createElement("i"));
      Object.assign(cell, { className: `cell ${STATES[mark]}`, title: `Slot ${slot}: ${STATES[mark]}` });
    });
    map.drawn = slots.map;
  }
  drawTable("slots", slots.rows.map((row) => [
    String(row.slot), { pill: row.state }, row.name, row.account, row.process, row.generation, row.reused, row.peer,
    duration(row.age), size(row.waiting), size(row.bytes_in), size(row.bytes_out),
  ]), view.q ? "No client matches." : "No slot has been used.");
  drawPager("slots", slots);
}

function drawQueues(queues) {
  const troubled = Object.entries(queues.states).filter(([state, n]) => n && state !== "ok");
  setText($("#queue-count"), view.q ? `${count(queues.matching)} found` : [
    `${count(queues.total)} of ${count(queues.limit)} subscriptions in use`,
    ...troubled.map(([state, n]) => `${count(n)} ${state === "dead" ? "with dead letters" : state}`),
  ].join(", "));
  drawTable("queues", queues.rows.map((row) => [
    row.pattern, row.group ? groupLink(row, `group ${row.group}`) : `${row.kind} ${row.client}`, groupState(row),
    ...["waiting", "held_back", "in_flight", "delayed", "dead"].map((key) => toJobs(row, row[key], { state: key.replace("held_back", "waiting") })),
    duration(row.oldest), size(row.bytes), row.members, toJobs(row, row.acked, { state: "done" }), row.retries,
  ]), view.q ? "No subscription matches." : "No subscriptions, so every publish is answered Unavailable.");
  drawPager("queues", queues);
}

function drawFound([{ data: found, why }, { data: schedules }], now) {
  const jobs = found?.jobs ?? [], text = view.q.trim();
  setText($("#jobs-count"), found?.has_more ? `the first ${count(jobs.length)}, of more` : `${count(jobs.length)} found`);
  drawTable("jobs", jobs.map((job) => [...jobRow(now)(job), job.is_orphan ? job.group : groupLink(job, job.group)]),
    why ?? "No group has or remembers a job with exactly that id or key.");
  $("#batch").hidden = !found?.is_batch;
  drawValue($("#batch span"), batchLink(text));
  drawValue($("#schedules-count"), schedules?.pages > 1
    ? { text: `all ${count(schedules.matching)} found`, href: `schedules?${new URLSearchParams({ q: text })}` } : `${count(schedules?.matching ?? 0)} found`);
  drawTable("schedules", (schedules?.rows ?? []).map(scheduleRow(now, schedules?.states)));
}

function draw(status, found) {
  const { region, settings } = status, since = start(status);
  $("#content").className = found ? "searching" : "";
  if (found) drawFound(found, status.time);
  $("#welcome").hidden = status.slots.used + status.recent_disconnects.length + status.subscriptions.total > 0;
  setText($("#welcome pre"), command(status, "worker", "MODULE:APP"));
  for (const element of document.querySelectorAll(".since")) setText(element, `since ${since}`);
  for (const [name, rates] of Object.entries(status.history)) drawChart(name, rates, 1, status.messages[name], since);
  const [shared, used] = [region.shared_pages, region.shared_pages_used];
  drawMeter("region", region.used_bytes, region.bytes);
  drawMeter("shared", used * region.page_bytes, shared * region.page_bytes, used > 0.95 * shared);
  drawStore(status.store);
  drawQueues(status.subscriptions);
  drawSlots(status.slots);
  drawTable("disconnects", status.recent_disconnects.slice(0, 10).map((end) => [
    `${duration(end.age)} ago`, end.client, end.peer, words(end.cause), end.detail || null,
  ]));
  drawList($("#discards"), Object.entries(status.discards).map(([key, n]) => [words(key), n]));
  drawList($("#settings"), Object.entries(settings).map(([key, value]) => [words(key), setting(key, value)]));
  changeView({ page: status.slots.page, queue_page: status.subscriptions.page });
}

const refresh = poll({
  query: () => ({ filter: view.q, queue_filter: view.q, page: view.page, queue_page: view.queue_page, rows: 12, unused: 0, by_name: 1 }),
  more: () => view.q.trim() && Promise.all([ask("search", { q: view.q }), ask("schedules", { q: view.q, rows: 12 })]),
  draw,
});

const box = $("input[name=q]");
let typing;

function search() {
  changeView({ q: box.value, page: 1, queue_page: 1 });
  clearTimeout(typing);
  typing = setTimeout(refresh, 150);
}

box.value = view.q;
box.addEventListener("input", search);
box.form.addEventListener("submit", (event) => event.preventDefault());
turnPages("queues", "queue_page", refresh);
turnPages("slots", "page", refresh);
$("#map").addEventListener("click", ({ target, currentTarget }) => {
  if (!target.matches(".cell:not(.free)")) return;
  box.value = `slot ${[...currentTarget.children].indexOf(target)}`;
  search();
});
