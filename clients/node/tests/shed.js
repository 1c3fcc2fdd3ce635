import assert from "node:assert/strict";
import { execFileSync, fork } from "node:child_process";
import { after, mock, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";

import { Redis } from "ioredis";
import { ShedError, connect } from "snowshed";

import { TOKEN, serve } from "./server.js";

const server = await serve();
const shed = connect(server.url);
const raw = new Redis(server.url);
after(async () => {
  shed.close();
  raw.disconnect();
  await server.kill();
});

const never = () => assert.fail("this key should be cached");
/** @param {number} length */
const upTo = (length) => Array.from({ length }, (_, index) => index);

function gate() {
  /** @type {(value?: unknown) => void} */
  let open = () => {};
  const opened = new Promise((resolve) => (open = resolve));
  return { open, opened };
}

/**
 * Starts a load that runs until `finish` gives it a value, or a promise of one.
 * @param {string} key
 * @param {import("snowshed").LoadOptions<unknown>} [options]
 */
async function slowLoad(key, options, client = shed) {
  const [started, finished] = [gate(), gate()];
  const result = client.getOrSet(key, () => (started.open(), finished.opened), options);
  await Promise.race([started.opened, result]);
  return { result, finish: finished.open };
}

/** @param {string} key */
function worker(key) {
  const child = fork(new URL("worker.js", import.meta.url), [server.url, key]);
  const [loading, waiting, values] = [gate(), gate(), gate()];
  const worker = { child, loads: 0, loading: loading.opened, waiting: waiting.opened, values: values.opened };
  child.on("message", (message) => {
    if (message === "loading") worker.loads += 1;
    (message === "loading" ? loading : message === "waiting" ? waiting : values).open(message);
  });
  return worker;
}

test("200 callers in 4 processes run the function once", async () => {
  const workers = upTo(4).map(() => worker("film:crowd"));
  await Promise.all(workers.map((it) => it.waiting));
  await Promise.race(workers.map((it) => it.loading));
  for (const { child, loads } of workers) if (loads > 0) child.send("Alien");
  assert.deepEqual((await Promise.all(workers.map((it) => it.values))).flat(), Array(200).fill("Alien"));
  assert.deepEqual(workers.map((it) => it.loads).sort(), [0, 0, 0, 1]);
});

test("an invalidation during another process's slow load leaves no stale value", async () => {
  const slow = worker("film:slow");
  await slow.loading;
  await shed.invalidate("film:slow");
  const later = shed.getOrSet("film:slow", () => "new");
  slow.child.on("message", (message) => message === "loading" && slow.child.send("new"));
  slow.child.send("old");
  assert.equal(await later, "new");
  await slow.values;
  assert.equal(await shed.getOrSet("film:slow", never), "new");
});

test("a caller does not share a claim that was sent before it arrived", async () => {
  const slow = await slowLoad("film:shared");
  const early = shed.getOrSet("film:shared", () => "new");
  await shed.getOrSet("film:round-trip", () => 1);
  await shed.invalidate("film:shared");
  const late = shed.getOrSet("film:shared", () => "new");
  await shed.getOrSet("film:round-trip", never);
  slow.finish("old");
  assert.deepEqual(await Promise.all([slow.result, late]), ["old", "new"]);
  await early;
});

test("when the loading process dies, another loads", async () => {
  const doomed = worker("film:orphan");
  await doomed.loading;
  const waiting = shed.getOrSet("film:orphan", () => "mine");
  doomed.child.kill("SIGKILL");
  assert.equal(await waiting, "mine");
});

test("values keep their types, and each caller gets its own copy", async () => {
  const film = () => ({ at: new Date(0), gross: 2n ** 70n, poster: Buffer.from([0, 255]), cast: new Map([[1, "Größe"]]) });
  const films = await Promise.all(upTo(3).map(() => shed.getOrSet("film:types", film)));
  films[1].poster.fill(7);
  assert.deepEqual([films[0], films[2], await shed.getOrSet("film:types", never)], [film(), film(), film()]);
  for (const value of [0, "", false, NaN]) {
    await shed.getOrSet(`film:falsy${value}`, () => value);
    assert.equal(await shed.getOrSet(`film:falsy${value}`, never), value);
  }
});

test("an absence is cached as one, and ends with its key or tag", async () => {
  assert.equal(await shed.getOrSet("film:none", () => null, { tags: ["new-films"] }), undefined);
  assert.equal(await shed.getOrSet("film:none", never), undefined);
  assert.deepEqual(await raw.call("SHED.CLAIM", "film:none"), ["absent"]);
  await shed.purge("new-films");
  assert.equal(await shed.getOrSet("film:none", () => undefined, { tags: never }), undefined);
  await shed.invalidate("film:none");
  assert.equal(await shed.getOrSet("film:none", () => "made"), "made");
});

test("a purge ends the values with its tag, also one that is still loading", async () => {
  await shed.getOrSet("film:t1", () => ({ actor: 7 }), { tags: (film) => [`actor:${film.actor}`] });
  await shed.getOrSet("film:t2", () => "kept", { tags: ["actor:8"] });
  const slow = await slowLoad("film:t3", { tags: ["actor:7"] });
  await shed.purge("actor:7");
  slow.finish("old");
  assert.equal(await slow.result, "old");
  const again = ["t1", "t2", "t3"].map((id) => shed.getOrSet(`film:${id}`, () => "new"));
  assert.deepEqual(await Promise.all(again), ["new", "kept", "new"]);
});

test("a loader's error reaches its caller unchanged, and frees the claim", async () => {
  const secret = new RangeError("secret");
  const slow = await slowLoad("film:bad");
  // The server reads both commands at once, so the claim is waiting when this connection has answered the first.
  const [pong, waiter] = [raw.ping(), raw.call("SHED.CLAIM", "film:bad")];
  await pong;
  await shed.getOrSet("film:pause", () => 1);
  slow.finish(Promise.reject(secret));
  await Promise.all([
    assert.rejects(slow.result, (error) => error === secret),
    assert.rejects(waiter, { message: "ORIGIN the loader threw RangeError" }),
  ]);
  assert.equal(await shed.getOrSet("film:bad", () => "good"), "good");
  await assert.rejects(shed.getOrSet("film:worse", () => Promise.reject(null)), (error) => error === null);
});

test("a value ends with the values that it was built from, at any depth, loaded or cached", async () => {
  let title = "";
  const film = () => shed.getOrSet("film:inner", () => title, { tags: ["actor:9"] });
  const card = () => shed.getOrSet("page:card", async () => `[${await film()}]`);
  const home = () => shed.getOrSet("page:home", async () => `<${await card()}>`);
  for (const end of [() => shed.invalidate("film:inner"), () => shed.purge("actor:9")]) {
    for (const readFirst of [home, card, film]) {
      title += "a";
      await end();
      await readFirst();
      assert.equal(await home(), `<[${title}]>`);
      assert.equal(await shed.getOrSet("page:home", never), `<[${title}]>`);
    }
  }
});

test("a value ends with the absences that it was built from", async () => {
  /** @type {string | undefined} */
  let title = undefined;
  const film = () => shed.getOrSet("film:unmade", () => title, { tags: ["premieres"] });
  const card = () => shed.getOrSet("page:no-card", film);
  const home = () => shed.getOrSet("page:no-home", async () => `<${await card()}>`);
  await film();
  await card();
  assert.equal(await home(), "<undefined>");
  title = "Alien";
  await shed.purge("premieres");
  assert.equal(await home(), "<Alien>");
});

test("2,000 callers of 200 nested keys load each once", async () => {
  const loadFilm = mock.fn(/** @param {number} id */ (id) => id);
  const loadPage = mock.fn(
    /** @param {number} id */
    (id) => Promise.all([id, id % 7, id % 3].map((id) => shed.getOrSet(`film:n${id}`, () => loadFilm(id)))),
  );
  const ids = upTo(2000).map((caller) => caller % 200);
  const pages = await Promise.all(ids.map((id) => shed.getOrSet(`page:n${id}`, () => loadPage(id))));
  assert.deepEqual(pages, ids.map((id) => [id, id % 7, id % 3]));
  assert.deepEqual([loadPage.mock.callCount(), loadFilm.mock.callCount()], [200, 200]);
});

test("hits and invalidations go on while more misses wait than may claim", async () => {
  await shed.getOrSet("film:hot", () => "hot");
  const finished = gate();
  const misses = upTo(100).map((id) => shed.getOrSet(`page:stuck${id}`, () => finished.opened));
  assert.equal(await shed.getOrSet("film:hot", never), "hot");
  await shed.invalidate("film:hot");
  finished.open("done");
  assert.deepEqual(await Promise.all(misses), Array(100).fill("done"));
});

test("an inner load runs on the outer one's permit if it gets none, and any other is refused", async () => {
  const outer = () => shed.getOrSet("narrow:outer", () => shed.getOrSet("narrow:inner", () => "inner"));
  assert.equal(await outer(), "inner");
  await shed.invalidate("narrow:inner");
  const slow = await slowLoad("narrow:outer");
  await assert.rejects(shed.getOrSet("narrow:other", never), { code: "OVERLOADED" });
  slow.finish("outer");
  assert.equal(await slow.result, "outer");
});

test("a loader that asks for its own key gets an error, but work that it leaves behind may", async () => {
  /** @returns {Promise<unknown>} */
  const loop = () => shed.getOrSet("page:loop", () => shed.getOrSet("film:loop", loop));
  await assert.rejects(loop(), { code: "CYCLE" });
  const ended = gate();
  let later;
  await shed.getOrSet("page:later", () => {
    later = ended.opened.then(() => shed.getOrSet("page:later", never));
    return "done";
  });
  ended.open();
  assert.equal(await later, "done");
});

test("callers of a loader that hangs time out", async () => {
  const [started, finished] = [gate(), gate()];
  const calls = upTo(2).map(() => shed.getOrSet("hasty:1", () => (started.open(), finished.opened)));
  await assert.rejects(Promise.race(calls), { code: "TIMEOUT" });
  finished.open("late");
  assert.equal(await Promise.any(calls), "late");
});

test("the client's own timeout ends a wait", async (t) => {
  const impatient = connect(server.url, { timeout: 1000 });
  t.after(() => impatient.close());
  const slow = await slowLoad("film:long");
  await assert.rejects(impatient.getOrSet("film:long", never), { code: "TIMEOUT" });
  slow.finish(1);
  await slow.result;
});

test("a value that can't be read is a miss", async () => {
  const [, token] = /** @type {string[]} */ (await raw.call("SHED.CLAIM", "film:foreign"));
  assert.equal(await raw.call("SHED.FILL", token, "{}"), 1);
  assert.equal(await shed.getOrSet("film:foreign", () => "mine"), "mine");
  assert.equal(await shed.getOrSet("film:foreign", never), "mine");
});

test("bad input is an error that names its cause, and leaves no claim behind", async () => {
  await assert.rejects(shed.getOrSet(`film:${"é".repeat(600)}`, never), /1024 bytes/);
  await assert.rejects(shed.getOrSet("film:\ud800", never), /Unicode/);
  await assert.rejects(shed.getOrSet("flim:1", never), { code: "ERR", message: /flim/ });
  // @ts-expect-error Keys are given one by one.
  await assert.rejects(shed.invalidate(["film:1"]), /must be a string/);
  await assert.rejects(shed.getOrSet("film:b0", () => () => {}), /could not be cloned/);
  await assert.rejects(shed.getOrSet("film:b1", () => Buffer.alloc(16 << 20)), /16 MiB/);
  await assert.rejects(shed.getOrSet("film:b2", () => 1, { tags: [""] }), /tag/);
  for (const id of upTo(3)) assert.equal(await shed.getOrSet(`film:b${id}`, () => id), id);
  assert.throws(() => connect(`http://:${TOKEN}@127.0.0.1`), (error) => !inspect(error).includes(TOKEN));
});

test("calls outlive a restart of the server, but an invalidation says that it failed", async (t) => {
  let own = await serve();
  const client = connect(own.url);
  t.after(() => (client.close(), own.kill()));
  const slow = await slowLoad("film:1", {}, client);
  const waiter = client.getOrSet("film:1", () => "direct");
  await client.getOrSet("film:2", () => 2);
  await own.kill();
  assert.equal(await waiter, "direct");
  await assert.rejects(client.invalidate("film:2"), { code: "CONNECTION", message: /ECONNREFUSED/ });
  own = await serve({ port: own.port });
  slow.finish("old");
  assert.equal(await slow.result, "old");
  assert.equal(await client.getOrSet("film:1", () => "new"), "new");
  assert.equal(await client.getOrSet("film:1", never), "new");
  await client.invalidate("film:1");
  client.close();
  await assert.rejects(client.getOrSet("film:1", never), { code: "CLOSED" });
});

test("with no server, loads are shared and bounded, and may be nested", async (t) => {
  const own = await serve();
  await own.kill();
  const client = connect(own.url);
  t.after(() => client.close());
  const [full, finished] = [gate(), gate()];
  let [loads, running, most] = [0, 0, 0];
  /** @param {number} id */
  async function load(id) {
    loads += 1;
    most = Math.max(most, ++running);
    if (running === 16) full.open();
    await finished.opened;
    const film = await client.getOrSet(`film:${id}`, () => ({ id }));
    running -= 1;
    return film;
  }
  const ids = upTo(400).map((caller) => caller % 40);
  const calls = Promise.all(ids.map((id) => client.getOrSet(`page:${id}`, () => load(id))));
  await full.opened;
  finished.open();
  const pages = await calls;
  assert.deepEqual(pages, ids.map((id) => ({ id })));
  assert.equal(new Set(pages).size, 400);
  assert.equal(most, 16);
  assert.ok(loads <= 80, `${loads} loads`);
});

test("a server that freezes is passed by, and gets the invalidations that it missed", async (t) => {
  const own = await serve();
  const client = connect(own.url, { timeout: 600_000 });
  t.after(() => (client.close(), own.kill()));
  const cached = { "film:deleted": [], "film:purged": ["actor:7"], "film:kept": [] };
  for (const [key, tags] of Object.entries(cached)) await client.getOrSet(key, () => "old", { tags });
  own.process.kill("SIGSTOP");
  while ((await client.getOrSet("film:kept", () => "direct")) !== "direct") await sleep(20);
  await assert.rejects(client.invalidate("flim:mistaken"), { code: "CONNECTION" });
  await assert.rejects(client.invalidate("film:deleted"), { code: "CONNECTION" });
  await assert.rejects(client.purge("actor:7"), { code: "CONNECTION" });
  own.process.kill("SIGCONT");
  const other = new Redis(own.url);
  while ((await other.exists("film:deleted", "film:purged")) > 0) await sleep(20);
  other.disconnect();
  assert.equal(await client.getOrSet("film:kept", never), "old");
});

test("a closed client leaves nothing on the promises that are made later", async () => {
  const marks = () => Object.getOwnPropertySymbols(Promise.resolve()).length;
  await shed.getOrSet("film:before", () => "Alien");
  const before = marks();
  const client = connect(server.url);
  await client.getOrSet("film:closed-client", () => "Alien");
  client.close();
  assert.equal(marks(), before);
});

test("a wrong or missing token is an error that doesn't show it", async (t) => {
  for (const [login, code] of [[":hunter2@", "WRONGPASS"], ["", "NOAUTH"]]) {
    const stranger = connect(`redis://${login}127.0.0.1:${server.port}`);
    t.after(() => stranger.close());
    const error = await stranger.getOrSet("film:1", never).catch((error) => error);
    assert.ok(error instanceof ShedError);
    assert.equal(error.code, code);
    assert.doesNotMatch(inspect(error, { depth: null }), /hunter2/);
  }
});

test("TLS checks the server's certificate and name", async (t) => {
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -subj /CN=test";
  const pem = execFileSync("openssl", `${request} -addext subjectAltName=DNS:localhost`.split(" "), { stdio: "pipe" });
  const [key, ca] = `${pem}`.split(/(?=-----BEGIN CERT)/);
  const own = await serve({ more: `[server]\ntls = { cert = '''${ca}''', key = '''${key}''' }` });
  t.after(own.kill);
  /** @type {(host: string, options: import("snowshed").ConnectOptions) => Promise<void>} */
  const reach = (host, options) => {
    const client = connect(`rediss://app:${encodeURIComponent(TOKEN)}@${host}:${own.port}`, options);
    return client.invalidate("film:1").finally(() => client.close());
  };
  await reach("localhost", { ca });
  await assert.rejects(reach("localhost", {}), { code: "CONNECTION", message: /self.signed/ });
  await assert.rejects(reach("127.0.0.1", { ca }), { code: "CONNECTION", message: /does not match/ });
});
