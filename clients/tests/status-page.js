// The status page and the drill's report in Chromium, against what crates/snowshed-cli/tests/cli/pages.rs
// has started. The steps of each test build on each other, and the tests run side by side.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer, get } from "node:http";
import { after, describe, test } from "node:test";
import { pathToFileURL } from "node:url";

import { Redis } from "ioredis";
import { chromium } from "playwright-core";

/** @typedef {import("playwright-core").Page} Page */
/** @typedef {import("node:test").TestContext} TestContext */
/** @typedef {{ url: string, resp: string }} Node */

/** @type {{ demo: { banner: string, pid: number }, nodes: [Node, Node], token: string, redis: string, report: string }} */
const { demo, nodes, token, redis, report } = JSON.parse(process.env.SERVERS ?? "");
const MARKUP = "<img src=x onerror=alert(1)>";
const PHONE = { width: 390, height: 844 };
const PATIENCE = 60_000;

const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu"] });

/**
 * Opens a page, and lists its requests and whatever its scripts throw or its policy blocks.
 * @param {string} url
 */
async function open(url) {
  const page = await browser.newPage();
  page.setDefaultTimeout(PATIENCE);
  /** @type {{ requests: string[], faults: string[] }} */
  const { requests, faults } = { requests: [], faults: [] };
  page.on("request", (request) => requests.push(request.url()));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (line) => line.text().includes("401") || faults.push(line.text()));
  await page.goto(url);
  return { page, requests, faults };
}

/**
 * @param {TestContext} t
 * @param {string} url
 */
function connect(t, url) {
  const client = new Redis(url, { retryStrategy: () => null });
  t.after(() => client.disconnect());
  return client;
}

/**
 * @param {Page} page
 * @param {string} text
 */
async function signIn(page, text) {
  await page.locator("#token").fill(text);
  await page.locator("#token").press("Enter");
}

/**
 * Waits until an element has this text, calling `meanwhile` over and over.
 * @param {Page} page
 * @param {string} selector
 * @param {RegExp} pattern White space counts as one space.
 * @param {() => Promise<unknown>} [meanwhile]
 */
async function shows(page, selector, pattern, meanwhile) {
  const deadline = Date.now() + PATIENCE;
  for (;;) {
    const text = (await page.locator(selector).innerText()).replace(/\s+/g, " ");
    if (pattern.test(text) || Date.now() > deadline) return assert.match(text, pattern);
    await meanwhile?.();
    await page.waitForTimeout(100);
  }
}

/**
 * Fails if the page needs sideways scrolling on a phone, or any text is cut off or tiny.
 * @param {Page} page
 */
async function assertFitsPhone(page) {
  const unreadable = () =>
    page.locator("body").evaluate((body) => {
      const faults = [];
      const walker = body.ownerDocument.createTreeWalker(body, globalThis.NodeFilter.SHOW_TEXT);
      while (walker.nextNode()) {
        const range = body.ownerDocument.createRange();
        range.selectNode(walker.currentNode);
        // The box is as it is drawn, so it shows a picture that was scaled down.
        const { width, height, left, right } = range.getBoundingClientRect();
        const text = walker.currentNode.textContent?.trim();
        if (text && width && (height < 12 || left < 0 || right > body.ownerDocument.documentElement.clientWidth)) {
          faults.push(text);
        }
      }
      return faults;
    });
  await page.setViewportSize(PHONE);
  // The status page draws its plots for the new width at its next poll.
  const deadline = Date.now() + PATIENCE;
  while ((await unreadable()).length && Date.now() < deadline) await page.waitForTimeout(100);
  assert.deepEqual(await unreadable(), []);
  assert.ok((await page.locator("html").evaluate((html) => html.scrollWidth)) <= PHONE.width);
}

/**
 * @param {number} count
 * @param {number} [first]
 */
function products(count, first = 1) {
  return Array.from({ length: count }, (_, index) => `product:${first + index}`);
}

/**
 * Serves each request from the next node in turn.
 * @param {TestContext} t
 */
async function roundRobin(t) {
  let turn = 0;
  const proxy = createServer(({ url, headers }, response) => {
    get(`${nodes[turn++ % 2 ? 1 : 0].url}${url}`, { headers }, (answer) =>
      answer.pipe(response.writeHead(answer.statusCode ?? 502, answer.headers)),
    ).on("error", () => response.destroy());
  });
  t.after(() => proxy.close().closeAllConnections());
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  return `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (proxy.address()).port}`;
}

describe("in Chromium", { concurrency: true }, () => {
  after(() => browser.close());

  test("the demo", { concurrency: false }, async (t) => {
    const { page, faults } = await open(demo.banner.match(/Status page: (\S+)/)?.[1] ?? "");
    const cache = connect(t, `redis://127.0.0.1:${demo.banner.match(/-p (\d+)/)?.[1]}`);
    const hammer = () => cache.mget([...Array(300).fill("product:77"), ...Array(100).fill("product:78")]);

    await t.test("totals stay when the rates are back at 0", async () => {
      await shows(page, "#tiles", /^Reads in all 0 /);
      await cache.mget(products(10));
      await cache.mget(products(5));
      await shows(page, "#tiles", /^Reads in all 15 0 a second now From memory or Redis 5 .* From the database 10 /);
      await shows(page, "#caches", /product shop 0 5 10 0 0 /);
      assert.ok((await page.locator("#reads-plot polygon").count()) > 0);
    });

    await t.test("the banner and the page say that a missing row was a spot check", async () => {
      assert.match(demo.banner, /spot checks[^]*does reach the database/);
      await cache.mget(demo.banner.match(/MGET (.*7654321)/)?.[1]?.split(" ") ?? []);
      await shows(page, "#tiles", /From the database 11 .* Turned away 2 /);
      await shows(page, "#spot-checks", /^Spot checks: 1\. .*through to the database/);
    });

    await t.test("idle keys give way to busy ones, which are in order with their shares", async () => {
      const readTen = () => cache.mget(Array(200).fill(products(10)).flat());
      await shows(page, "#hot-keys", /^product( ([1-9]|10) [\d.]+%){10}$/, readTen);
      await shows(page, "#hot-keys", /^product 77 (6|7|8)[\d.]+% 78 (1|2|3)[\d.]+%$/, hammer);
    });

    await t.test("a selected key stays selected while the rest goes on", async () => {
      await page.locator("#hot-keys code").getByText("77", { exact: true }).dblclick();
      await cache.get("rate:7");
      await shows(page, "#caches", /rate shop \S+ 0 1 /);
      assert.equal(await page.evaluate(() => globalThis.getSelection()?.toString()), "77");
      await page.locator("h1").click();
      await shows(page, "#hot-keys", /rate 7 100%/, () => cache.get("rate:7"));
    });

    await t.test("a phone shows the figures on its first screen", async () => {
      await assertFitsPhone(page);
      const tiles = await page.locator("#tiles").boundingBox();
      assert.ok(tiles && tiles.y + tiles.height < PHONE.height);
      assert.deepEqual(faults, []);
    });

    await t.test("a server that has stopped leaves its figures dimmed, with the last contact", async () => {
      process.kill(demo.pid, "SIGKILL");
      await shows(page, "#troubles", /does not answer.*last contact, at \d+:\d+/);
      await shows(page, "#state", /^unreachable$/);
      const opacity = await page.locator("#status").evaluate((main) => globalThis.getComputedStyle(main).opacity);
      assert.ok(Number(opacity) < 0.5);
    });
  });

  test("a fleet with callers", { concurrency: false }, async (t) => {
    const { page, requests, faults } = await open(nodes[0].url);
    const [one, other] = [connect(t, nodes[0].resp), connect(t, nodes[1].resp)];

    await t.test("a wrong token, or one with a control character, brings the form again", async () => {
      await signIn(page, "not-the-token");
      await shows(page, "#denied", /Refused/);
      await signIn(page, `${token}\u0001`);
      await shows(page, "#denied", /control character/);
      await page.reload();
      assert.ok(await page.locator("#status").isHidden());
      await signIn(page, token);
      await shows(page, "#state", /^healthy$/);
    });

    await t.test("a key is shown as text", async () => {
      const key = new RegExp(MARKUP.replace(/[()]/g, "\\$&"));
      await shows(page, "#hot-keys", key, () => one.get(`tag:${MARKUP}`));
      assert.equal(await page.locator("img").count(), 0);
    });

    await t.test("behind a round-robin proxy it gives one node's rates, and says so", async (t) => {
      const proxied = await open(await roundRobin(t));
      await signIn(proxied.page, token);
      const readBoth = () => Promise.all([one.mget(products(10)), other.mget(products(10))]);
      await shows(proxied.page, "#notice", /^2 nodes have answered/, readBoth);
      await shows(proxied.page, "#tiles", /^Reads in all \S+ [1-9]\S* a second now/, readBoth);
      assert.deepEqual(proxied.faults, []);
      await proxied.page.close();
    });

    await t.test("failing loads are stated at the top", async () => {
      await assert.rejects(one.get("broken:1"));
      await shows(page, "#troubles", /A load of broken failed.*malformed JSON/);
      await shows(page, "#state", /^trouble$/);
      await shows(page, "#origins", /shop (recent failures|loads paused)/);
    });

    await t.test("without Redis it says so, and the key that keeps missing is the hottest", async (t) => {
      await assert.rejects(connect(t, redis).shutdown("NOSAVE"));
      await shows(page, "#troubles", /can't reach Redis/);
      await shows(page, "#hot-keys", /product 999 /, () => one.mget(Array(50).fill("product:999")));
    });

    await t.test("the token is forgotten on request, and went nowhere else", async () => {
      await page.locator("#forget").click();
      await page.locator("#login").waitFor();
      assert.deepEqual(faults, []);
      assert.deepEqual([...new Set(requests.map((url) => new URL(url).origin))], [nodes[0].url]);
      assert.ok(requests.every((url) => !url.includes(token)));
    });
  });

  test("the drill's report can be read on a phone, and loads nothing else", async () => {
    const { page, requests, faults } = await open(pathToFileURL(report).href);
    await assertFitsPhone(page);
    assert.equal(await page.locator("svg:visible .peak").count(), 3);
    assert.deepEqual([requests.length, faults], [1, []]);
  });
});
