// A worker for Node.js 20 or later. how-to/http.md explains it.
import { setTimeout as sleep } from "node:timers/promises";

const { ROUTER_URL = "http://127.0.0.1:9005", ROUTER_TOKEN = "" } = process.env;
const [pattern, group] = process.argv.slice(2);
const handle = async (job) => job.payload.toUpperCase(); // Your work. It returns text, or nothing.

async function post(path, body) {
  const request = { method: "POST", body, headers: { Authorization: `Bearer ${ROUTER_TOKEN}` } };
  const read = async (response) => [response.status, await response.text()];
  for (; ; await sleep(1000)) { // until the router is there and has room
    const away = (error) => [503, `${ROUTER_URL}: ${error.cause ?? error}`];
    const [status, text] = await fetch(`${ROUTER_URL}/v1/${path}`, request).then(read).catch(away);
    if (status < 300 || status === 409) return text; // With 409, the job is no longer ours.
    if (status < 500 && status !== 408 && status !== 429) throw new Error(text); // A proxy has 5xx of its own.
    console.error(`waiting: ${status} ${text.replace(/\s+/g, " ").slice(0, 200)}`);
  }
}

let isBusy = false, isStopping = false; // A job that has been taken is finished first.
for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, () => (isBusy ? (isStopping = true) : process.exit()));

for (const take = JSON.stringify({ pattern, group, retry_timeout: 60, wait: 30 }); !isStopping; isBusy = false) {
  for (const job of JSON.parse(await post("take", take)).jobs) {
    isBusy = true;
    const nack = (error) => post(`leases/${job.lease}/nack?${new URLSearchParams({ reason: String(error).slice(0, 255) })}`);
    await handle(job).then((result) => post(`leases/${job.lease}/ack`, result)).catch(nack);
  }
}
