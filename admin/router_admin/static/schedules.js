// The page that lists the schedules.

import { scheduleRow } from "./cells.js";
import { $, drawPager, drawTable, setText } from "./dom.js";
import { count } from "./format.js";
import { ask, poll } from "./page.js";
import { turnPages, view } from "./view.js";

function draw(status, { data, why }) {
  if (!data) return why;
  setText($("#count"), count(data.matching));
  drawTable("schedules", data.rows.map(scheduleRow(status.time, data.states)));
  drawPager("schedules", data);
}

turnPages("schedules", "page", poll({ title: "Schedules", more: () => ask("schedules", { q: view.q, page: view.page, rows: 50 }), draw }));
