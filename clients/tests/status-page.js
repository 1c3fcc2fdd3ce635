// The status page in Chromium, against the shop that crates/snowshed-cli/tests/cli/clients.rs serves.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { test } from "node:test";

import { Redis } from "ioredis";
import { chromium } from "playwright-core";

const { SNOWSHED_RESP: resp = "", SNOWSHED_URL: url = "", SNOWSHED_TOKEN: token = "" } = process.env;
const MARKUP = "<img src=x onerror=alert(1)>";

test("the page asks for a token, shows live numbers and keeps keys as text", async (t) => {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu"] });
  t.after(() => browser.close());
  const cache = new Redis(resp);
  t.after(() => cache.disconnect());
  const page = await browser.newPage();
  page.setDefaultTimeout(60_000);

  /** @type {string[]} */
  const requests = [];
  /** @type {string[]} */
  const faults = [];
  page.on("request", (request) => requests.push(request.url()));
  page.on("pageerror", (error) => faults.push(error.message));
  // A request that the page's policy blocks shows only in the console.
  page.on("console", (line) => line.text().includes("401") || faults.push(line.text()));

  /** @param {string} text */
  async function signIn(text) {
    await page.locator("#token").fill(text);
    await page.keyboard.press("Enter");
  }
  await page.goto(url);
  await signIn("not-the-token");
  await page.locator("#denied", { hasText: "Refused" }).waitFor();
  assert.ok(await page.locator("#status").isHidden());
  await signIn(token);
  await page.locator("#state", { hasText: /^healthy$/ }).waitFor();

  const total = page.locator("#tiles .card", { hasText: "Reads in all" });
  await total.getByText(/^0/).waitFor();
  await cache.mget(Array.from({ length: 250 }, (_, index) => `product:${100 + index}`));
  await total.getByText(/^250/).waitFor();
  assert.ok((await page.locator("#reads-plot polygon").count()) > 0);
  assert.match(await page.locator("#caches").innerText(), /product\s+shop/);

  // Hot keys come from a sample of recent hits.
  const hotKey = page.locator("#hot-keys code").getByText(MARKUP, { exact: true });
  await cache.get(`tag:${MARKUP}`);
  for (let round = 0; !(await hotKey.isVisible()); round++) {
    assert.ok(round < 300, "the hot key never showed");
    await cache.mget(Array(500).fill(`tag:${MARKUP}`));
    await page.waitForTimeout(200);
  }
  assert.equal(await page.locator("img").count(), 0);

  await page.locator("#forget").click();
  await page.locator("#login").waitFor();
  assert.deepEqual(faults, []);
  assert.deepEqual([...new Set(requests.map((request) => new URL(request).origin))], [url]);
  assert.ok(requests.every((request) => !request.includes(token)));
});
