// Going through the store a step at a time, so that a large backlog holds nobody up.

import { jobRow } from "./cells.js";
import { $, drawPager, drawTable, setText } from "./dom.js";
import { count } from "./format.js";
import { ask } from "./page.js";

const ROWS = 50;

// Throws the reason if a step gets no answer.
export async function* steps(path, query) {
  for (let place = "", isFirst = true; place || isFirst; isFirst = false) {
    const { data, why } = await ask(path, { ...query, place });
    if (!data) throw why;
    yield data;
    place = data.next;
  }
}

// It returns a function that counts again, unless the last count was too slow or too recent.
// `draw` is given the rows, largest first: each has a name, its count, and what else the server said of it.
export function counter(path, query, draw) {
  let againAt = 0;
  return async (total) => {
    if (Date.now() < againAt) return;
    const rows = new Map(), began = Date.now(), isFirst = !againAt, note = $(`#${path}-count`);
    const drawAll = () => draw([...rows.values()].sort((a, b) => b[1] - a[1] || a[0].localeCompare(b[0])));
    let counted = 0;
    againAt = Infinity;
    try {
      for await (const step of total ? steps(path, query) : []) {
        for (const [name, jobs, ...rest] of step.counts) rows.set(name, [name, (rows.get(name)?.[1] ?? 0) + jobs, ...rest]);
        counted += step.counted;
        if (isFirst && step.next) {
          drawAll();
          setText(note, `so far, with ${count(counted)} jobs counted`);
        }
      }
      drawAll();
      setText(note, Date.now() - began > 2000 ? `as of ${new Date().toLocaleTimeString()}` : "");
    } catch (why) {
      setText(note, String(why));
    }
    againAt = Date.now() + 10 * (Date.now() - began);
  };
}

// The table of jobs, in pages. It reads only as far as the page needs, and stands still until it is refreshed.
// `read` gives the steps, and `now` the server's time.
export function listJobs(read, now) {
  let list, page = 1;

  async function fill(its = list) {
    draw();
    if (its.isReading) return;
    its.isReading = true;
    try {
      while (its === list && !its.isWhole && its.jobs.length <= page * ROWS) {
        const { value, done } = await its.steps.next();
        its.jobs.push(...(value?.jobs ?? []));
        its.isWhole = done;
        draw();
      }
    } catch (why) {
      Object.assign(its, { why, isWhole: true });
    }
    its.isReading = false;
    draw();
  }

  function draw() {
    const { jobs, isWhole, why, at } = list, isLooking = !isWhole && jobs.length <= page * ROWS;
    drawTable("jobs", jobs.slice((page - 1) * ROWS, page * ROWS).map(jobRow(list.now)), why ?? (isWhole ? "There are none." : "Looking…"));
    drawPager("jobs", { page, pages: Math.ceil(jobs.length / ROWS), more: !isWhole });
    setText($("#jobs-count"), why ?? `${isWhole ? `${count(jobs.length)} found, ` : isLooking ? "still looking, " : ""}as of ${at}`);
  }

  function begin() {
    [list, page] = [{ steps: read(), jobs: [], now: now(), at: new Date().toLocaleTimeString() }, 1];
    fill();
  }

  $("#jobs-pager").addEventListener("click", ({ target }) => {
    if (!target.matches("[aria-disabled=false]")) return;
    page += Number(target.dataset.step);
    fill();
  });
  $("#refresh").addEventListener("click", begin);
  return () => list ?? begin();
}
