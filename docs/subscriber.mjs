// Print a queue's messages, one a line, and ack each once it is written. See reference/protocol.md.
import { connect } from "node:net";

const [REGISTER, PROTOCOL_ERROR, HELLO, SUBSCRIBE, UNSUBSCRIBE] = [1, 7, 16, 22, 23];
const [ACK, HOLD, ANSWER, ENDED, JOBS] = [34, 35, 48, 50, 53];
const ACCEPTED = 3, WINDOW = 128;
const GREETING = 0, SUBSCRIBER = 1, FAREWELL = 2; // The tags of our three questions.

function fail(why) {
  console.error(`subscriber: ${why}`);
  process.exit(1);
}
process.on("uncaughtException", (error) => fail(error.message)); // Stream errors come here too.

const uint = (size) => (n) => Buffer.from(n.toString(16).padStart(2 * size, "0"), "hex");
const [u8, u16, u32, u64] = [1, 2, 4, 8].map(uint);

function text(string) {
  const bytes = Buffer.from(string);
  if (bytes.length > 255) fail("a pattern, group or token is at most 255 bytes");
  return Buffer.concat([u8(bytes.length), bytes]);
}

function send(type, ...fields) {
  const body = Buffer.concat([u8(type), ...fields]);
  socket.write(Buffer.concat([u32(body.length), body]));
}

async function* frames(stream) {
  let input = Buffer.alloc(0);
  for await (const chunk of stream) {
    input = Buffer.concat([input, chunk]);
    while (input.length >= 4) {
      const end = 4 + input.readUInt32BE(0);
      if (end > 4 + 67_000) fail("the server sent an oversized frame");
      if (input.length < end) break;
      yield [input.readUInt8(4), input.subarray(5, end)];
      input = input.subarray(end);
    }
  }
}

function onAnswer(fields) {
  const tag = Number(fields.readBigUInt64BE(0)), detail = fields.subarray(13).toString();
  if (fields.readUInt8(8) !== ACCEPTED) fail(detail);
  if (tag === GREETING) {
    send(SUBSCRIBE, u64(SUBSCRIBER), u8(0), u32(WINDOW), u32(0), text(pattern), text(group));
  } else if (tag === SUBSCRIBER) {
    terms = JSON.parse(detail);
    console.error("subscribed");
  } else if (tag === FAREWELL) process.exit(0);
}

function onJobs(fields) {
  const batch = fields.subarray(21 + fields.readUInt8(20)); // It follows the queue's name.
  const count = batch.readUInt16BE(0), lines = [];
  for (let i = 0, at = 2 + 2 * count; i < count; i++) {
    const end = at + batch.readUInt16BE(2 + 2 * i);
    if (end > batch.length) fail("the server sent a short batch");
    lines.push(batch.subarray(at, end), Buffer.from("\n"));
    at = end;
  }
  const these = [u64(SUBSCRIBER), u64(fields.readBigUInt64BE(8)), u16(count)];
  // However slowly our output is read, the messages must not time out meanwhile.
  const holding = setInterval(() => send(HOLD, ...these), (terms.retry_timeout * 1000) / 3);
  process.stdout.write(Buffer.concat(lines), (error) => {
    clearInterval(holding);
    if (!error) send(ACK, ...these);
  });
}

function leave() {
  if (!terms || leaving) process.exit(0); // Nothing to give back yet, or a second signal.
  leaving = true;
  send(UNSUBSCRIBE, u64(FAREWELL), u64(SUBSCRIBER));
}

const [pattern, group = "", ...extra] = process.argv.slice(2);
if (!pattern || extra.length) fail("usage: node subscriber.mjs PATTERN [GROUP]");
const { ROUTER_SERVER, ROUTER_TOKEN = "" } = process.env;
const [, host, port] = /^\[?(.+?)\]?:(\d+)$/.exec(ROUTER_SERVER || "127.0.0.1:9003")
  ?? fail("ROUTER_SERVER must be HOST:PORT");
const socket = connect({ host, port, noDelay: true });
let terms, leaving = false;
process.on("SIGINT", leave).on("SIGTERM", leave);

for await (const [type, fields] of frames(socket)) {
  if (type === REGISTER) {
    send(HELLO, Buffer.from("SLOTROUT"), u16(1), u8(0), u32(0), text(""), text(ROUTER_TOKEN));
  } else if (type === ANSWER) onAnswer(fields);
  else if (type === JOBS) leaving || onJobs(fields);
  else if (type === ENDED) fail("the group was deleted");
  else if (type === PROTOCOL_ERROR) fail(`protocol error ${fields[0]}`);
  else fail(`unexpected frame of type ${type}`);
}
fail("the server closed the connection");
