// What every page does: it polls, and shows the server's health and trouble, or that it has no answer.

import { $, setText, sync } from "./dom.js";
import { duration } from "./format.js";

const HEALTH = { ok: "Healthy", trouble: "Trouble", draining: "Draining", standby: "Standing by", down: "No answer", locked: "Logged out" };
const PATIENCE = 6000;

// Gives `data`; or else the HTTP `code` with the server's `why`, if there was an answer at all.
export async function ask(path, query) {
  try {
    const response = await fetch(new URL(`api/${path}?${new URLSearchParams(query)}`, location.origin + location.pathname), {
      headers: { "X-Requested-With": "fetch" }, // so that a refusal opens no password dialog
      signal: AbortSignal.timeout(PATIENCE),
    });
    return response.ok ? { data: await response.json() } : { code: response.status, why: await response.text() };
  } catch {
    return { why: "The server is not answering." };
  }
}

function drawHealth(health, title) {
  $("#health").className = `pill ${health}`;
  setText($("#health"), HEALTH[health]);
  document.title = [title, HEALTH[health], "Slot Router"].filter(Boolean).join(" · ");
}

// Only the backticks at the end of a line mark a command. Any others are part of a name.
function drawTrouble(item, line) {
  const [, text, command] = line.match(/^(.* )`(routerctl .*)`$/s) ?? [line, line];
  sync(item, command ? [text, command] : [text], (i) => (i ? "code" : "span"), setText);
}

function drawOutage(code, answeredAt) {
  const stale = answeredAt ? ` What you see is from ${answeredAt.toLocaleTimeString()}.` : "";
  const problem = code ? `The server answers with status ${code}` : "The server is not answering";
  setText($("#offline span"), code === 401 ? `The server wants another token.${stale}` : `${problem}.${stale} Still trying.`);
  $("#login").hidden = code !== 401;
}

function drawFrame(status, missing) {
  setText($("#about"), `v${status.version} · up ${duration(status.uptime)} · ${status.settings.listen}`);
  sync($("#trouble"), status.trouble, () => "li", drawTrouble);
  $("#more-trouble").hidden = status.trouble.length < 2 || $("#trouble").className === "open";
  setText($("#more-trouble"), `Show ${status.trouble.length - 1} more`);
  setText($("#standby-store"), `Its store is ${status.store.location}`);
  setText($("#missing"), missing ?? "");
  $("#standby").hidden = status.leading;
  $("#missing").hidden = !missing;
  $("#content").hidden = !status.leading || Boolean(missing);
  $("main").hidden = false;
}

// `query` gives the parameters of the status, and `more` asks for whatever else the page shows.
// `draw` is given both answers, and may return a text to show in place of the page.
// It returns a function that refreshes the page at once.
export function poll({ title, query = () => ({ rows: 0 }), more, draw }) {
  let timer, latest = 0, answeredAt = null;
  async function refresh() {
    const mine = ++latest;
    clearTimeout(timer);
    const [{ data: status, code }, answer] = await Promise.all([ask("status", query()), more()]);
    if (mine !== latest) return;
    if (code !== 401) timer = setTimeout(refresh, document.hidden ? 10000 : 1000);
    document.body.classList.toggle("offline", !status);
    $("#offline").hidden = Boolean(status);
    drawHealth(status?.health ?? (code === 401 ? "locked" : "down"), title);
    if (!status) return drawOutage(code, answeredAt);
    answeredAt = new Date();
    drawFrame(status, status.leading ? draw(status, answer) : null);
  }
  $("#more-trouble").addEventListener("click", () => {
    $("#trouble").className = "open";
    $("#more-trouble").hidden = true;
  });
  $("#login").addEventListener("click", () => location.reload());
  document.addEventListener("visibilitychange", refresh);
  refresh();
  return refresh;
}
