// The status page. It polls /status once a second and plots the differences between reports.
// Whatever the server sends goes into the page as text, never as markup.

/**
 * @typedef {object} Filter
 * @property {string} kind
 * @property {boolean} active
 * @property {number} keys
 * @property {number} bytes
 * @property {number} announced
 * @property {number} spot_checks
 * @property {string | null} scanned_at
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
 * @property {string | null} load_error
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
 */

/**
 * @typedef {object} Report
 * @property {string} node
 * @property {string} version
 * @property {string} now
 * @property {number} nodes
 * @property {number} uptime_seconds
 * @property {number} connections
 * @property {number} memory_used
 * @property {number} memory_limit
 * @property {CacheStatus[]} caches
 * @property {OriginStatus[]} origins
 * @property {Following[]} following
 * @property {string[]} troubles
 * @property {Record<string, string[]>} hot_keys
 * @property {Record<string, number[]>} hot_key_shares
 */

/** @typedef {(report: Report) => number} Counter */
/** @typedef {{ label: string, colour: string, count: Counter }} Series */
/** @typedef {Node | string} Content */

const WINDOW_SECONDS = 120;
const MAX_TOKEN_BYTES = 16384;
const FROM_CACHE = ["local", "shared", "merged", "stale"];
const TURNED_AWAY = ["key_rule", "filter"];
const FAILED = ["throttled", "failed"];
const SOURCES = [...FROM_CACHE, ...TURNED_AWAY, "origin", ...FAILED];

/** @type {Series[]} */
const READS = [
  { label: "memory", colour: "#3b82c4", count: reads(["local"]) },
  { label: "Redis", colour: "#7fc0e6", count: reads(["shared"]) },
  { label: "another read's load", colour: "#9b87d3", count: reads(["merged"]) },
  { label: "turned away", colour: "#4fae8b", count: reads(TURNED_AWAY) },
  { label: "stale", colour: "#9aa5b1", count: reads(["stale"]) },
  { label: "database", colour: "#e8a23a", count: reads(["origin"]) },
  { label: "failed", colour: "#d6534d", count: reads(FAILED) },
];

/** @type {Series[]} */
const LOADS = [
  { label: "keys", colour: "#9b87d3", count: (r) => sum(r.caches.map((c) => c.keys_loaded)) },
  { label: "calls", colour: "#e8a23a", count: calls },
  { label: "failures", colour: "#d6534d", count: (r) => sum(r.origins.map((o) => o.failures)) },
];

/** @type {{ at: number, report: Report }[]} Every recent answer, from whichever node. */
let answers = [];
/** @type {Report[]} Those of the node that is shown. */
let reports = [];
/** @type {number | undefined} */
let lastContact;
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
 * How fast a counter rose on the way to one report, or NaN if there is none before it.
 * @param {Counter} count
 */
function rate(count, index = reports.length - 1) {
  const [before, after] = [reports[index - 1], reports[index]];
  if (!before || !after) return NaN;
  return (count(after) - count(before)) / (after.uptime_seconds - before.uptime_seconds);
}

/** @param {number} number */
function short(number) {
  if (Number.isNaN(number)) return "–";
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
 * Rounded down, so that 100% means all.
 * @param {number} share From 0 to 1.
 */
function percent(share) {
  if (share > 0 && share < 0.001) return "under 0.1%";
  return `${Math.floor(1000 * share) / 10}%`;
}

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Replaces what an element holds, unless that would end a selection that has been or is being made.
 * @param {string} id
 * @param {Content[]} children
 */
function fill(id, ...children) {
  const [element, selection] = [byId(id), getSelection()];
  const fresh = /** @type {HTMLElement} */ (element.cloneNode());
  fresh.append(...children);
  const differs = !fresh.isEqualNode(element);
  const isSelected = selection?.type === "Range" && selection.containsNode(element, true);
  const isHeld = differs && (isSelected || element.matches(":active"));
  element.classList.toggle("held", isHeld && isSelected);
  if (differs && !isHeld) element.replaceChildren(...Array.from(fresh.childNodes));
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
  fill(id, picture, legend);
}

/**
 * @param {string} id
 * @param {string[]} headings
 * @param {Content[][]} rows
 */
function table(id, headings, rows) {
  const head = html("tr", ...headings.map((heading) => html("th", heading)));
  /** @type {(content: Content, column: number) => HTMLElement} */
  const cell = (content, column) => {
    const element = html(content === "–" ? "td.empty" : "td", content);
    // A narrow screen shows each row as a card, with the headings inside.
    element.dataset.heading = headings[column];
    return element;
  };
  const body = rows.map((row) => html("tr", ...row.map(cell)));
  fill(id, html("thead", head), html("tbody", ...body));
}

/**
 * @param {Filter | null} filter
 * @param {number} now In milliseconds.
 * @returns {Content}
 */
function filterHealth(filter, now) {
  if (!filter) return "–";
  const state = filter.active ? html("span.good", "on") : html("span.bad", "off");
  const facts = filter.bytes ? [`${short(filter.keys)} keys in ${size(filter.bytes)}`] : [];
  if (filter.announced) facts.push(`${short(filter.announced)} added since the scan`);
  if (filter.scanned_at) {
    facts.push(`scanned ${span((now - Date.parse(filter.scanned_at)) / 1000)} ago`);
  }
  return html("div", `${filter.kind}, `, state, html("small", facts.join(", ")));
}

/**
 * @param {Following | undefined} following
 * @returns {Content}
 */
function followingHealth(following) {
  if (!following) return "–";
  const { behind, lag_seconds: lag, leader } = following;
  if (behind) return html("span.bad", "behind");
  const facts = html("small", `as of ${span(lag ?? 0)} ago; the log is read by ${leader}`);
  return html("div", html("span.good", "up to date"), facts);
}

/**
 * @param {OriginStatus} origin
 * @param {CacheStatus[]} caches
 */
function originHealth(origin, caches) {
  if (origin.breaker_open) return html("span.bad", "loads paused");
  const hasFailed = caches.some((cache) => cache.origin === origin.name && cache.load_error);
  return hasFailed ? html("span.bad", "recent failures") : html("span.good", "healthy");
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
  const total = reads(SOURCES)(report);
  /** @type {(label: string, sources: string[]) => [string, string, string]} */
  const part = (label, sources) => {
    const count = reads(sources)(report);
    return [label, short(count), total ? `${percent(count / total)} of reads` : "no reads yet"];
  };
  /** @type {[string, string, string][]} */
  const tiles = [
    ["Reads in all", short(total), `${short(rate(reads(SOURCES)))} a second now`],
    part("From memory or Redis", FROM_CACHE),
    part("From the database", ["origin"]),
    part("Turned away", TURNED_AWAY),
    part("Failed", FAILED),
    ["Memory", size(report.memory_used), `of ${size(report.memory_limit)}`],
  ];
  const cards = tiles.map(([label, value, note]) =>
    html("div.card", html("dt", label), html("dd", value, html("small", note))),
  );
  fill("tiles", ...cards);

  const checks = sum(report.caches.map((cache) => cache.filter?.spot_checks ?? 0));
  const note =
    `Spot checks: ${short(checks)}. A filter turns away keys that have no row, but lets about five a ` +
    "second through to the database, in case it hides a row that was added behind its back.";
  fill("spot-checks", ...(checks ? [note] : []));
}

/** @param {Report} report */
function showHotKeys(report) {
  const lists = Object.entries(report.hot_keys).flatMap(([name, keys]) => {
    const shares = report.hot_key_shares[name] ?? [];
    const items = keys.map((key, place) =>
      html("li", html("code", key || name), html("span.quiet", percent(shares[place] ?? 0))),
    );
    return keys.length ? [html("div", html("h3", name), html("ol", ...items))] : [];
  });
  const maySee = Object.keys(report.hot_keys).length > 0;
  const none = maySee ? "Nothing has been read lately." : "Hot keys need the admin permission.";
  fill("hot-keys", ...(lists.length ? lists : [html("p.quiet", none)]));
}

/** @param {Report} report */
function showTables(report) {
  const now = Date.parse(report.now);
  const totals = [FROM_CACHE, ["origin"], TURNED_AWAY, FAILED];
  const headings = ["From memory or Redis", "From the database", "Turned away", "Failed"];
  table(
    "caches",
    ["Cache", "Origin", "Reads a second", ...headings, "Entries", "Pinned", "Filter", "Next cutover"],
    report.caches.map((cache) => [
      cache.name,
      cache.origin,
      short(rate(reads(SOURCES, cache.name))),
      ...totals.map((sources) => short(reads(sources, cache.name)(report))),
      short(cache.entries),
      short(cache.pins),
      filterHealth(cache.filter, now),
      countdown(cache.next_cutover, now),
    ]),
  );
  table(
    "origins",
    ["Origin", "State", "Running", "Waiting", "Calls", "Failed", "Mean time", "Following"],
    report.origins.map((origin) => [
      origin.name,
      originHealth(origin, report.caches),
      `${origin.running} of ${origin.max_concurrency}`,
      short(origin.queued),
      short(origin.calls),
      short(origin.failures),
      origin.calls ? `${((1000 * origin.seconds) / origin.calls).toFixed(1)} ms` : "–",
      followingHealth(report.following.find((following) => following.origin === origin.name)),
    ]),
  );
}

/** @param {Report} report */
function show(report) {
  const about = [
    `node ${report.node}`,
    `version ${report.version}`,
    `up ${span(report.uptime_seconds)}`,
    `nodes in the fleet: ${report.nodes}`,
    `connections: ${short(report.connections)}`,
  ];
  fill("about", about.join(" · "));
  showState(report.troubles.length ? "trouble" : "healthy", report.troubles);
  const nodes = answeringNodes().length;
  const notice =
    `${nodes} nodes have answered at this address, and each counts only its own reads. These ` +
    `figures are those of node ${report.node}. Open a node's own address to choose one.`;
  fill("notice", ...(nodes > 1 ? [notice] : []));
  showTiles(report);
  plot("reads-plot", READS, "stacked", report.uptime_seconds);
  plot("origin-plot", LOADS, "lines", report.uptime_seconds);
  showHotKeys(report);
  showTables(report);
}

/**
 * @param {"healthy" | "trouble" | "unreachable" | "locked"} state
 * @param {string[]} troubles
 */
function showState(state, troubles) {
  byId("state").textContent = state;
  byId("state").className = `badge ${state === "healthy" ? "good" : "bad"}`;
  byId("status").classList.toggle("dimmed", state === "unreachable");
  fill("troubles", ...troubles.map((trouble) => html("li", trouble)));
}

/** @param {string} cause */
function showLostContact(cause) {
  // Whatever answers next may be another process.
  answers = [];
  const time = new Date(lastContact ?? 0).toLocaleTimeString();
  const since = lastContact ? ` The figures below are from the last contact, at ${time}.` : "";
  showState("unreachable", [`${cause}${since}`]);
}

function answeringNodes() {
  return [...new Set(answers.map(({ report }) => report.node))];
}

/**
 * Behind a balancer the answers come from several nodes, whose counters can't be compared. So the page
 * stays with one for as long as that answers in its turn.
 * @param {Report} report
 * @returns {Report} The report to show.
 */
function remember(report) {
  const at = (lastContact = Date.now());
  answers = answers.filter((answer) => answer.at > at - 1000 * (WINDOW_SECONDS + 1));
  answers.push({ at, report });
  const latest = answers.slice(-2 * answeringNodes().length).map((answer) => answer.report.node);
  const node = latest.find((node) => node === reports[0]?.node) ?? report.node;
  reports = answers.map((answer) => answer.report).filter((old) => old.node === node);
  return reports.at(-1) ?? report;
}

/** @param {string} reason Why the last token was refused, if there was one. */
function askForToken(reason) {
  clearTimeout(timer);
  sessionStorage.removeItem("token");
  [answers, lastContact] = [[], undefined];
  showState("locked", []);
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
    if (response.ok) {
      /** @type {Report} */
      const report = await response.json();
      if (token !== sessionStorage.getItem("token")) return;
      byId("login").hidden = true;
      byId("status").hidden = false;
      byId("forget").hidden = !token;
      show(remember(report));
    } else {
      showLostContact(`The server answers with the error ${response.status}.`);
    }
  } catch (error) {
    showLostContact("The server does not answer.");
    console.warn(error);
  }
  clearTimeout(timer);
  timer = window.setTimeout(poll, 1000);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const input = /** @type {HTMLInputElement} */ (byId("token"));
  const token = input.value.trim();
  input.value = "";
  // A header carries bytes, so the token goes as its UTF-8.
  const bytes = new TextEncoder().encode(token);
  if (/\p{Cc}/u.test(token) || bytes.length > MAX_TOKEN_BYTES) {
    askForToken("That is not a token: it has a control character, or is too long. Copy it again.");
    return;
  }
  sessionStorage.setItem("token", String.fromCharCode(...bytes));
  void poll();
});
byId("forget").addEventListener("click", () => askForToken(""));
void poll();
