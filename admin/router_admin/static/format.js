// Numbers and settings, as people read them.

export const count = (n) => n.toLocaleString("en");
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
export const words = (key) => key.replaceAll("_", " ");

export function size(bytes) {
  if (bytes === null) return null;
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const UNITS = [[86400, "d"], [3600, "h"], [60, "min"]];

// A setting is shown `exactly`, and an age roughly.
export function duration(seconds, exactly = false) {
  if (seconds == null) return null;
  const fits = ([length]) => (exactly ? seconds && seconds % length === 0 : seconds >= 2 * length);
  const [length, unit] = UNITS.find(fits) ?? [1, "s"];
  return `${exactly ? seconds / length : Math.floor(seconds / length)} ${unit}`;
}

export function rate(perSecond) {
  const [length, unit] = [[1, "s"], ...UNITS.toReversed()].find(([length]) => +(perSecond * length).toFixed(6) % 1 === 0) ?? [1, "s"];
  return `${+(perSecond * length).toPrecision(6)}/${unit}`;
}

// A time that something takes.
export const span = (seconds) => (seconds < 1 ? `${+(seconds * 1000).toPrecision(2)} ms` : seconds < 10 ? `${seconds.toFixed(1)} s` : duration(seconds));

// From the server's `now`, since its clock may differ from the reader's.
export const when = (time, now) => (time > now ? `in ${duration(time - now)}` : `${duration(now - time)} ago`);

export function moment(time, now) {
  if (time == null) return null;
  return `${new Date(time * 1000).toLocaleString("sv", { timeZoneName: "shortOffset" })} (${when(time, now)})`;
}

// When the router started, or took over, which is when its counts began.
export function start({ time, counting_for }) {
  const shown = new Date((time - counting_for) * 1000).toLocaleString("sv");
  return counting_for < 43200 ? shown.slice(11, 16) : shown.slice(0, 16);
}

export function setting(key, value) {
  if (["queue_memory", "store_size", "max_payload"].includes(key)) return size(value);
  if (key === "subscriber_retry_timeout" && value === null) return "30 min in a group, else 10 s";
  if (key.endsWith("_timeout")) return `${value} s`;
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return value.join(", ") || "none";
  return String(value ?? (key === "max_queued" ? "all that fit" : "none"));
}
