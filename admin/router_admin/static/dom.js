// Putting values on the page. Every name goes in as text, never as markup.

import { compact, count, duration } from "./format.js";

export const $ = (selector, within = document) => within.querySelector(selector);

// A character such as U+202E would reverse the text after it, so it is spelled out.
const spell = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

// What has not changed is left alone, so that it can be selected and copied while the page is live.
export function setText(element, text) {
  const shown = text.replace(/\p{Bidi_Control}/gu, spell);
  if (element.textContent !== shown) element.textContent = shown;
}

export function sync(parent, items, tagOf, draw) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  items.forEach((item, i) => {
    draw(parent.children[i] ?? parent.appendChild(document.createElement(tagOf(i))), item, i);
  });
}

// A value is a text, a number, null for none, or an object with a `text`, a `pill`, an `href` and a `label` for that.
export function drawValue(parent, value) {
  const tag = value?.href ? "A" : "SPAN";
  if (parent.firstChild?.tagName !== tag) parent.replaceChildren(document.createElement(tag));
  const content = parent.firstChild;
  if (value?.href) content.setAttribute("href", value.href);
  content.ariaLabel = value?.label ?? null;
  content.className = value?.pill ? `pill ${value.pill}` : value ? "" : "quiet";
  setText(content, value?.text ?? value?.pill ?? (typeof value === "number" ? count(value) : value ?? "–"));
}

// A row is known by its first link and its first text. It keeps its element, and so the focus, wherever it moves.
function syncRows(body, rows) {
  const old = new Map([...body.children].map((tr) => [tr.key, tr])), focused = document.activeElement, hadFocus = body.contains(focused);
  const elements = rows.map((row) => {
    const key = `${row.find((value) => value?.href)?.href} ${row.find((value) => typeof value === "string" && !row[0]?.label)}`;
    const tr = old.get(key) ?? Object.assign(document.createElement("tr"), { key });
    old.delete(key);
    return tr;
  });
  for (const tr of [...body.children]) if (!elements.includes(tr)) tr.remove();
  elements.forEach((tr, i) => body.children[i] === tr || body.insertBefore(tr, body.children[i]));
  if (hadFocus) (focused.isConnected ? focused : body.closest(".scroll")).focus({ preventScroll: true });
  return elements;
}

export function drawTable(id, rows, ifEmpty) {
  const heads = $(`#${id} thead tr`).children;
  syncRows($(`#${id} tbody`), rows).forEach((tr, i) => {
    sync(tr, rows[i], () => "td", (td, value, column) => {
      td.className = `${heads[column].className} ${value == null ? "none" : ""}`;
      td.dataset.label = heads[column].textContent;
      drawValue(td, value);
    });
  });
  $(`#${id}`).hidden = !rows.length;
  $(`#${id}-empty`).hidden = rows.length > 0;
  if (ifEmpty) setText($(`#${id}-empty`), ifEmpty);
}

// One element for each item, made from a template.
export function drawEach(parent, template, items, draw) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append($(template).content.cloneNode(true));
  items.forEach((item, i) => draw(parent.children[i], item));
}

// Each tab is a link, and whether it is the current one.
export function drawTabs(tabs) {
  sync($("#tabs"), tabs, () => "span", (span, [value, isCurrent]) => {
    drawValue(span, value);
    span.firstChild.ariaCurrent = isCurrent ? "page" : null;
  });
}

export function drawList(list, pairs) {
  sync(list, pairs.flat(), (i) => (i % 2 ? "dd" : "dt"), drawValue);
}

// `values` are `step` seconds apart, and the chart is at least a minute wide.
export function drawChart(name, values, step, total, since) {
  const figure = $(`[data-chart="${name}"]`), peak = Math.max(0, ...values);
  const seconds = Math.max(60, values.length * step), width = 300 / (seconds / step - 1);
  const left = 300 - (values.length - 1) * width;
  const line = values.map((value, i) => `${left + i * width},${40 - (38 * value) / (peak || 1)}`).join(" ");
  $("polyline", figure).setAttribute("points", line);
  $("polygon", figure).setAttribute("points", `${left},40 ${line} 300,40`);
  setText($("strong", figure), values.length ? compact(values.at(-1)) : "–");
  setText($(".peak", figure), `peak ${compact(peak)} in ${duration(seconds)}`);
  setText($(".total", figure), total === null ? "" : `${count(total)} since ${since}`);
}

// `pages` may be only as many as are known so far, if there are `more`.
export function drawPager(id, { page, pages, more = false }) {
  const pager = $(`#${id}-pager`);
  pager.hidden = pages < 2 && !more;
  setText($("span", pager), more ? `Page ${count(page)}` : `Page ${count(page)} of ${count(pages)}`);
  pager.firstElementChild.ariaDisabled = page === 1;
  pager.lastElementChild.ariaDisabled = page >= pages;
}
