// Polls the snapshot and draws it. Every name goes in as text, never as markup.

const STATES = { a: "active", s: "stalled", c: "closing", ".": "free" };
const HEALTH = { ok: "Healthy", trouble: "Trouble", draining: "Draining", down: "No answer" };
const MAX_CELLS = 20000;
const query = { page: 1, queue_page: 1, filter: "", rows: 12, unused: 0 };
const $ = (selector, within = document) => within.querySelector(selector);

const count = (n) => n.toLocaleString("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const words = (key) => key.replaceAll("_", " ");

function size(bytes) {
  if (bytes === null) return null;
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds === null) return null;
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [length, unit] = units.find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

// What has not changed is left alone, so that it can be selected and copied while the page is live.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function sync(parent, items, tagOf, draw) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  items.forEach((item, i) => {
    draw(parent.children[i] ?? parent.appendChild(document.createElement(tagOf(i))), item, i);
  });
}

function drawTable(id, rows) {
  const heads = $(`#${id} thead tr`).children;
  sync($(`#${id} tbody`), rows, () => "tr", (tr, row) => {
    sync(tr, row, () => "td", (td, value, column) => {
      const content = td.firstChild ?? td.appendChild(document.createElement("span"));
      const text = value?.pill ?? (typeof value === "number" ? count(value) : value ?? "–");
      td.className = heads[column].className;
      td.title = text.length > 40 ? text : "";
      content.className = value?.pill ? `pill ${value.pill}` : "";
      setText(content, text);
    });
  });
  $(`#${id}`).hidden = !rows.length;
  $(`#${id}-empty`).hidden = rows.length > 0;
}

function drawList(id, pairs) {
  sync($(`#${id}`), pairs.flat(), (i) => (i % 2 ? "dd" : "dt"), setText);
}

function drawPager(id, key, { page, pages }) {
  const pager = $(`#${id}-pager`);
  query[key] = page;
  pager.hidden = pages < 2;
  setText($("span", pager), `Page ${count(page)} of ${count(pages)}`);
  pager.firstElementChild.ariaDisabled = page === 1;
  pager.lastElementChild.ariaDisabled = page === pages;
}

function drawHealth(health) {
  $("#health").className = `pill ${health}`;
  setText($("#health"), HEALTH[health]);
  document.title = `${HEALTH[health]} · Slot Router`;
}

function drawChart(figure, rates, total) {
  const peak = Math.max(0, ...rates);
  const step = 300 / Math.max(59, rates.length - 1);
  const left = 300 - (rates.length - 1) * step;
  const line = rates.map((rate, i) => `${left + i * step},${40 - (38 * rate) / (peak || 1)}`).join(" ");
  $("polyline", figure).setAttribute("points", line);
  $("polygon", figure).setAttribute("points", `${left},40 ${line} 300,40`);
  setText($("strong", figure), compact(rates.at(-1) ?? 0));
  setText($(".peak", figure), `peak ${compact(peak)} in ${duration(Math.max(60, rates.length))}`);
  setText($(".total", figure), `${count(total)} in all`);
}

function drawMeter(name, used, limit) {
  const meter = $(`[data-meter="${name}"]`);
  const share = limit ? used / limit : 0;
  meter.className = share > 0.95 && name !== "region" ? "full" : "";
  $("i", meter).style.width = used ? `max(3px, ${100 * share}%)` : 0;
  setText($("span", meter), `${size(used)} of ${size(limit)}`);
}

function drawStore(store) {
  // On a small disk, the disk is the limit.
  drawMeter("store", store.used_bytes, Math.min(store.limit_bytes, store.used_bytes + store.disk_free_bytes));
  const seconds = store.recent_commit_seconds;
  const speed = seconds === null ? "" : ` · commits take ${+(seconds * 1000).toPrecision(2)} ms`;
  setText($("#store"), `${store.location ?? "none"}${speed}`);
}

function drawSlots(slots) {
  const map = $("#map");
  const summary = `${count(slots.used)} of ${count(slots.total)} in use, ${count(slots.stalled)} stalled`;
  setText($("#slot-count"), summary);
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
    String(row.slot), { pill: row.state }, row.name, row.generation, row.reused, row.peer,
    duration(row.age), size(row.waiting), size(row.bytes_in), size(row.bytes_out),
  ]));
  setText($("#slots-empty"), query.filter ? "No slot matches the filter." : "No slot has been used.");
  drawPager("slots", "page", slots);
}

function drawQueues(queues) {
  const state = (row) => (row.full ? "full" : row.members ? "ok" : "unattended");
  setText($("#queue-count"), `${count(queues.total)} of ${count(queues.limit)} subscriptions`);
  drawTable("queues", queues.rows.map((row) => [
    row.pattern, `${row.kind} ${row.group ?? row.client}`, { pill: state(row) }, row.backlog,
    size(row.bytes), duration(row.oldest), row.members,
    `${count(row.in_flight)} / ${count(row.window)}`, row.acked, row.retries, row.dead,
  ]));
  drawPager("queues", "queue_page", queues);
}

function setting(key, value) {
  if (["queue_memory", "store_size", "max_payload"].includes(key)) return size(value);
  if (key === "subscriber_retry_timeout" && value === null) return "30 min in a group, else 10 s";
  if (key.endsWith("_timeout")) return `${value} s`;
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return value.join(", ") || "none";
  return String(value ?? (key === "max_queued" ? "all that fit" : "none"));
}

function draw(status) {
  const { region, settings } = status;
  drawHealth(status.health);
  setText($("#about"), `v${status.version} · up ${duration(status.uptime)} · ${settings.listen}`);
  sync($("#trouble"), status.trouble, () => "li", setText);

  const port = settings.listen.split(":").at(-1);
  const server = port === "9003" ? "" : ` --server ${location.hostname}:${port}`;
  $("#welcome").hidden = status.slots.used > 0 || status.recent_disconnects.length > 0;
  setText($("#welcome pre"), `routerctl listen --name alice${server}\nrouterctl send alice hello${server}`);

  for (const figure of document.querySelectorAll("[data-chart]")) {
    drawChart(figure, status.history[figure.dataset.chart], status.messages[figure.dataset.chart]);
  }
  drawMeter("region", region.used_bytes, region.bytes);
  drawMeter("shared", region.shared_pages_used * region.page_bytes, region.shared_pages * region.page_bytes);
  drawStore(status.store);
  drawSlots(status.slots);
  drawQueues(status.subscriptions);
  drawTable("disconnects", status.recent_disconnects.slice(0, 10).map((end) => [
    `${duration(end.age)} ago`, end.client, end.peer, words(end.cause), end.detail || null,
  ]));
  drawList("discards", Object.entries(status.discards).map(([key, n]) => [words(key), count(n)]));
  drawList("settings", Object.entries(settings).map(([key, value]) => [words(key), setting(key, value)]));
  $("main").hidden = false;
}

let timer, latest = 0, answeredAt = null;

async function refresh() {
  const mine = ++latest;
  clearTimeout(timer);
  let status, problem = "The server is not answering";
  try {
    const url = new URL(`api/status?${new URLSearchParams(query)}`, location.origin + location.pathname);
    const response = await fetch(url, { signal: AbortSignal.timeout(3000) });
    if (response.ok) status = await response.json();
    else problem = `The server answers with status ${response.status}`;
  } catch {
    // It is reported below, as a server that does not answer.
  }
  if (mine !== latest) return;
  timer = setTimeout(refresh, document.hidden ? 10000 : 1000);
  document.body.classList.toggle("offline", !status);
  $("#offline").hidden = Boolean(status);
  if (status) {
    answeredAt = new Date();
    draw(status);
  } else {
    const stale = answeredAt ? ` What you see is from ${answeredAt.toLocaleTimeString()}.` : "";
    drawHealth("down");
    setText($("#offline"), `${problem}.${stale} Still trying.`);
  }
}

function filterBy(text) {
  Object.assign(query, { filter: ($("#filter").value = text), page: 1 });
  refresh();
}

$("#filter").addEventListener("input", (event) => filterBy(event.target.value));
$("#map").addEventListener("click", ({ target, currentTarget }) => {
  if (target.matches(".cell:not(.free)")) filterBy(String([...currentTarget.children].indexOf(target)));
});
for (const [id, key] of [["slots", "page"], ["queues", "queue_page"]]) {
  $(`#${id}-pager`).addEventListener("click", ({ target }) => {
    query[key] = Math.max(1, query[key] + Number(target.dataset.step ?? 0));
    refresh();
  });
}
document.addEventListener("visibilitychange", refresh);
refresh();
