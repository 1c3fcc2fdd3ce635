// The status page. It polls /status once a second and plots the differences between reports.
// Whatever the server sends goes into the page as text, never as markup.

/**
 * @typedef {object} Filter
 * @property {string} kind
 * @property {boolean} active
 * @property {number} keys
 * @property {number} bytes
 * @property {number} announced
 * @property {string | null} scanned_at
 * @property {string | null} error
 */

/**
 * @typedef {object} CacheStatus
 * @property {string} name
 * @property {string} origin
 * @property {Record<string, number>} reads
 * @property {number} keys_loaded
 * @property {number} entries
 * @property {number} pins
 * @property {string | null} next_cutover
 * @property {Filter | null} filter
 */

/**
 * @typedef {object} OriginStatus
 * @property {string} name
 * @property {number} running
 * @property {number} queued
 * @property {number} max_concurrency
 * @property {boolean} breaker_open
 * @property {number} calls
 * @property {number} failures
 * @property {number} seconds
 */

/**
 * @typedef {object} Following
 * @property {string} origin
 * @property {string | null} leader
 * @property {number | null} lag_seconds
 * @property {boolean} behind
 * @property {string | null} error
 */

/**
 * @typedef {object} Report
 * @property {string} node
 * @property {string} version
 * @property {string} now
 * @property {boolean} attached
 * @property {number} nodes
 * @property {number} uptime_seconds
 * @property {number} connections
 * @property {number} memory_used
 * @property {number} memory_limit
 * @property {number} pending_invalidations
 * @property {CacheStatus[]} caches
 * @property {OriginStatus[]} origins
 * @property {Following[]} following
 * @property {Record<string, string[]>} hot_keys
 */

/** @typedef {(report: Report) => number} Counter */
/** @typedef {{ label: string, colour: string, count: Counter }} Series */
/** @typedef {Node | string} Content */

const WINDOW_SECONDS = 120;
const SPARED = ["local", "shared", "merged", "stale", "key_rule", "filter"];
const SOURCES = [...SPARED, "origin", "throttled", "failed"];

/** @type {Series[]} */
const READS = [
  { label: "local tier", colour: "#3b82c4", count: reads(["local"]) },
  { label: "shared tier", colour: "#7fc0e6", count: reads(["shared"]) },
  { label: "merged", colour: "#9b87d3", count: reads(["merged"]) },
  { label: "key rule or filter", colour: "#4fae8b", count: reads(["key_rule", "filter"]) },
  { label: "stale", colour: "#9aa5b1", count: reads(["stale"]) },
  { label: "origin", colour: "#e8a23a", count: reads(["origin"]) },
  { label: "throttled or failed", colour: "#d6534d", count: reads(["throttled", "failed"]) },
];

/** @type {Series[]} */
const LOADS = [
  { label: "keys", colour: "#9b87d3", count: (r) => sum(r.caches.map((c) => c.keys_loaded)) },
  { label: "calls", colour: "#e8a23a", count: calls },
  { label: "failures", colour: "#d6534d", count: (r) => sum(r.origins.map((o) => o.failures)) },
];

/** @type {Report[]} */
let reports = [];
let timer = 0;

/** @param {number[]} numbers */
function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

/** @param {Report} report */
function calls(report) {
  return sum(report.origins.map((origin) => origin.calls));
}

/**
 * @param {string[]} sources
 * @param {string} [name] One cache, instead of all.
 * @returns {Counter}
 */
function reads(sources, name) {
  return (report) => {
    const caches = report.caches.filter((cache) => name === undefined || cache.name === name);
    return sum(caches.flatMap((cache) => sources.map((source) => cache.reads[source] ?? 0)));
  };
}

/**
 * How fast a counter rose on the way to one report.
 * @param {Counter} count
 */
function rate(count, index = reports.length - 1) {
  const [before, after] = [reports[index - 1], reports[index]];
  if (!before || !after) return 0;
  return (count(after) - count(before)) / (after.uptime_seconds - before.uptime_seconds);
}

/** @param {number} number */
function short(number) {
  return number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
}

/** @param {number} bytes */
function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** @param {number} seconds */
function span(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 120) return `${whole} s`;
  if (whole < 7200) return `${Math.floor(whole / 60)} min`;
  return whole < 172800 ? `${Math.floor(whole / 3600)} h` : `${Math.floor(whole / 86400)} days`;
}

/**
 * @param {Report} report
 * @param {string} [name]
 */
function sparedShare(report, name) {
  const total = reads(SOURCES, name)(report);
  return total ? `${Math.floor((1000 * reads(SPARED, name)(report)) / total) / 10}%` : "–";
}

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {string} tag The tag's name, then its classes, joined by dots.
 * @param {Content[]} children
 */
function html(tag, ...children) {
  const [name = "", ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  element.append(...children);
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Content[]} children
 */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  element.append(...children);
  return element;
}

/**
 * Draws the series' rates as stacked areas, or as lines.
 * @param {string} id
 * @param {Series[]} series
 * @param {"stacked" | "lines"} style
 * @param {number} now The node's uptime, at the right edge.
 */
function plot(id, series, style, now) {
  const [width, height, left, top, bottom] = [byId(id).clientWidth, 190, 40, 8, 170];
  const times = reports.slice(1).map((report) => report.uptime_seconds);
  const levels = series.map((_, layer) => {
    const counted = series.slice(style === "stacked" ? 0 : layer, layer + 1);
    return times.map((_, index) => sum(counted.map(({ count }) => rate(count, index + 1))));
  });
  const peak = Math.max(2, ...levels.flat());
  const step = 10 ** Math.floor(Math.log10(peak));
  const ceiling = Math.ceil(peak / step) * step;
  /** @param {number} time */
  const x = (time) => Math.max(left, width - ((now - time) / WINDOW_SECONDS) * (width - left));
  /** @param {number} value */
  const y = (value) => bottom - (value / ceiling) * (bottom - top);
  /** @param {number[]} values */
  const points = (values) => times.map((time, index) => `${x(time)},${y(values[index] ?? 0)}`);

  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  picture.ariaLabel = `${series.map(({ label }) => label).join(", ")}: the last two minutes`;
  for (const value of [0, ceiling / 2, ceiling]) {
    picture.append(
      svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, short(value)),
    );
  }
  picture.append(
    svg("text", { x: left, y: height - 4 }, `${span(WINDOW_SECONDS)} ago`),
    svg("text", { x: width, y: height - 4, "text-anchor": "end" }, "now"),
  );
  const legend = html("ul");
  series.forEach(({ label, colour, count }, layer) => {
    const [line, floor] = [points(levels[layer] ?? []), points(levels[layer - 1] ?? []).reverse()];
    const stroke = { fill: "none", stroke: colour, "stroke-width": 2, "stroke-linejoin": "round" };
    if (style === "stacked") {
      picture.append(svg("polygon", { points: [...line, ...floor].join(" "), fill: colour }));
    } else if (levels[layer]?.some((value) => value > 0)) {
      picture.append(svg("polyline", { points: line.join(" "), ...stroke }));
    }
    const item = html("li", `${label} `, html("span.quiet", short(rate(count))));
    item.style.setProperty("--colour", colour);
    legend.append(item);
  });
  byId(id).replaceChildren(picture, legend);
}

/**
 * @param {string} id
 * @param {string[]} headings
 * @param {Content[][]} rows
 */
function table(id, headings, rows) {
  const head = html("tr", ...headings.map((heading) => html("th", heading)));
  const body = rows.map((row) => html("tr", ...row.map((cell) => html("td", cell))));
  byId(id).replaceChildren(html("thead", head), html("tbody", ...body));
}

/**
 * @param {Filter | null} filter
 * @param {number} now In milliseconds.
 * @returns {Content}
 */
function filterHealth(filter, now) {
  if (!filter) return "–";
  const state = filter.active ? html("span.good", "active") : html("span.bad", "off");
  const facts = [`${short(filter.keys)} keys in ${size(filter.bytes)}`];
  if (filter.announced) facts.push(`${short(filter.announced)} announced`);
  if (filter.scanned_at) {
    facts.push(`scanned ${span((now - Date.parse(filter.scanned_at)) / 1000)} ago`);
  }
  const error = filter.error ? [html("small.bad", filter.error)] : [];
  return html("div", `${filter.kind}, `, state, html("small", facts.join(", ")), ...error);
}

/**
 * @param {Following | undefined} following
 * @returns {Content}
 */
function followingHealth(following) {
  if (!following) return "–";
  const { behind, error, lag_seconds: lag, leader } = following;
  if (behind) return html("div", html("span.bad", "behind"), html("small.bad", error ?? ""));
  const facts = html("small", `heartbeat ${span(lag ?? 0)} ago from ${leader}`);
  return html("div", html("span.good", "followed"), facts);
}

/**
 * @param {string | null} instant
 * @param {number} now In milliseconds.
 * @returns {Content}
 */
function countdown(instant, now) {
  if (!instant) return "–";
  const local = new Date(instant).toLocaleString(undefined, { timeZoneName: "short" });
  return html("div", `in ${span((Date.parse(instant) - now) / 1000)}`, html("small", local));
}

/** @param {Report} report */
function showTiles(report) {
  const pending = report.pending_invalidations;
  /** @type {[string, string, string][]} */
  const tiles = [
    ["Reads a second", short(rate(reads(SOURCES))), `${short(reads(SOURCES)(report))} in all`],
    ["Spared the origin", sparedShare(report), "of all reads"],
    ["Origin calls a second", short(rate(calls)), `${short(calls(report))} in all`],
    ["Local tier", size(report.memory_used), `of ${size(report.memory_limit)}`],
    ["Nodes", `${report.nodes}`, pending ? `${pending} invalidations to retry` : "in the fleet"],
    ["Connections", short(report.connections), "to this node"],
  ];
  const cards = tiles.map(([label, value, note]) =>
    html("div.card", html("dt", label), html("dd", value, html("small", note))),
  );
  byId("tiles").replaceChildren(...cards);
}

/** @param {Report} report */
function showHotKeys(report) {
  const lists = Object.entries(report.hot_keys).flatMap(([name, keys]) => [
    html("dt", name),
    html("dd", ...(keys.length ? keys.map((key) => html("code", key)) : ["–"])),
  ]);
  if (!lists.length) lists.push(html("dt", "Hot keys need the admin permission."));
  byId("hot-keys").replaceChildren(...lists);
}

/** @param {Report} report */
function show(report) {
  const now = Date.parse(report.now);
  const uptime = span(report.uptime_seconds);
  byId("about").textContent = `version ${report.version} · node ${report.node} · up ${uptime}`;
  showState(report.attached ? "attached" : "detached");
  showTiles(report);
  plot("reads-plot", READS, "stacked", report.uptime_seconds);
  plot("origin-plot", LOADS, "lines", report.uptime_seconds);
  table(
    "caches",
    ["Cache", "Origin", "Reads/s", "Spared", "Entries", "Pins", "Filter", "Next cutover"],
    report.caches.map((cache) => [
      cache.name,
      cache.origin,
      short(rate(reads(SOURCES, cache.name))),
      sparedShare(report, cache.name),
      short(cache.entries),
      short(cache.pins),
      filterHealth(cache.filter, now),
      countdown(cache.next_cutover, now),
    ]),
  );
  table(
    "origins",
    ["Origin", "Running", "Queued", "Mean call", "Failures", "Breaker", "Log"],
    report.origins.map((origin) => [
      origin.name,
      `${origin.running} of ${origin.max_concurrency}`,
      short(origin.queued),
      origin.calls ? `${((1000 * origin.seconds) / origin.calls).toFixed(1)} ms` : "–",
      short(origin.failures),
      origin.breaker_open ? html("span.bad", "open") : html("span.good", "shut"),
      followingHealth(report.following.find((following) => following.origin === origin.name)),
    ]),
  );
  showHotKeys(report);
}

/** @param {string} state */
function showState(state) {
  byId("state").textContent = state;
  byId("state").className = `badge ${state === "attached" ? "good" : "bad"}`;
}

/** @param {Report} report */
function remember(report) {
  // Another node's counters, or a restarted one's, can't be compared with these.
  const start = report.uptime_seconds - WINDOW_SECONDS - 1;
  reports = reports.filter((old) => old.node === report.node && old.uptime_seconds > start);
  reports.push(report);
}

/** @param {string} reason Why the last token was refused, if there was one. */
function askForToken(reason) {
  sessionStorage.removeItem("token");
  reports = [];
  showState("locked");
  byId("about").textContent = "";
  byId("denied").textContent = reason;
  byId("status").hidden = byId("forget").hidden = true;
  byId("login").hidden = false;
  byId("token").focus();
}

async function poll() {
  const token = sessionStorage.getItem("token");
  try {
    const response = await fetch("status", {
      headers: token ? { authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(5000),
    });
    if (response.status === 401) {
      askForToken(token ? `Refused: ${(await response.json()).detail}.` : "");
      return;
    }
    if (!response.ok) throw new Error(response.statusText);
    /** @type {Report} */
    const report = await response.json();
    byId("login").hidden = true;
    byId("status").hidden = false;
    byId("forget").hidden = !token;
    remember(report);
    show(report);
  } catch (error) {
    showState("unreachable");
    console.warn(error);
  }
  clearTimeout(timer);
  timer = window.setTimeout(poll, 1000);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const input = /** @type {HTMLInputElement} */ (byId("token"));
  // A header carries bytes, so the token goes as its UTF-8.
  const bytes = new TextEncoder().encode(input.value.trim());
  sessionStorage.setItem("token", String.fromCharCode(...bytes));
  input.value = "";
  void poll();
});
byId("forget").addEventListener("click", () => askForToken(""));
void poll();
