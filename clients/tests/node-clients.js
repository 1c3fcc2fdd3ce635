// ioredis, node-redis and their recipes, against the shop that crates/snowshed-cli/tests/cli/clients.rs serves.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { test } from "node:test";
import { promisify } from "node:util";

import { Redis } from "ioredis";
import { createClient } from "redis";

import * as ioredisRecipe from "../recipes/ioredis.js";
import * as nodeRedisRecipe from "../recipes/node-redis.js";

const { SNOWSHED_RESP: url = "", DATABASE_URL: database = "" } = process.env;
const BROKEN = 13;
const NUMBERS = Array.from({ length: 500 }, (_, index) => 100 + index);

/** @param {number} id */
const product = (id) => ({ id, name: `Größe ${id}` });
/** @param {number} id */
const row = (id) => JSON.stringify(product(id));
/** @param {string} sql */
const commit = (sql) => () => promisify(execFile)("psql", [database, "-Xqc", sql]);

for (const protocol of /** @type {const} */ ([2, 3])) {
  test(`ioredis on RESP${protocol}`, async (t) => {
    const cache = new Redis(url, { protocol, connectionName: "checkout" });
    t.after(() => cache.disconnect());
    assert.match(`${await cache.client("INFO")}`, new RegExp(`resp=${protocol}`));
    assert.equal(await cache.get("product:1"), row(1));
    assert.deepEqual(await cache.mget("product:2", "product:0"), [row(2), null]);
    assert.equal(await cache.exists("product:1", "product:0"), 1);
    await assert.rejects(cache.set("product:1", "{}"), /DEL/);
    await assert.rejects(cache.get(`product:${BROKEN}`), /ORIGIN/);
    for (const batch of [cache.pipeline(), cache.multi()]) {
      batch.del("product:100").get("product:0");
      NUMBERS.forEach((id) => batch.get(`product:${id}`));
      const replies = [1, null, ...NUMBERS.map(row)].map((reply) => [null, reply]);
      assert.deepEqual(await batch.exec(), replies);
    }
    assert.equal(await cache.quit(), "OK");
  });

  test(`node-redis on RESP${protocol}`, async (t) => {
    const cache = await createClient({ url, RESP: protocol, name: "checkout" }).connect();
    t.after(() => cache.destroy());
    assert.equal((await cache.clientInfo()).resp, protocol);
    assert.equal(await cache.get("product:1"), row(1));
    assert.deepEqual(await cache.mGet(["product:2", "product:0"]), [row(2), null]);
    assert.equal(await cache.exists(["product:1", "product:0"]), 1);
    await assert.rejects(cache.set("product:1", "{}"), /DEL/);
    await assert.rejects(cache.get(`product:${BROKEN}`), /ORIGIN/);
    for (const send of /** @type {const} */ (["execAsPipeline", "exec"])) {
      const batch = cache.multi().del("product:100").get("product:0");
      NUMBERS.forEach((id) => batch.get(`product:${id}`));
      assert.deepEqual(await batch[send](), [1, null, ...NUMBERS.map(row)]);
    }
  });
}

/**
 * @template Cache
 * @param {Cache} cache
 * @param {{
 *   getProduct(cache: Cache, id: number): Promise<unknown>,
 *   getProducts(cache: Cache, ids: number[]): Promise<unknown[]>,
 *   changeProduct(cache: Cache, id: number, commit: () => Promise<unknown>): Promise<void>,
 * }} recipe
 */
async function follow(cache, { getProduct, getProducts, changeProduct }) {
  assert.deepEqual(await getProducts(cache, []), []);
  assert.deepEqual(await getProducts(cache, [5000, 7]), [null, product(7)]);
  await changeProduct(cache, 5000, commit("INSERT INTO products VALUES (5000, 'New')"));
  assert.deepEqual(await getProduct(cache, 5000), { id: 5000, name: "New" });
  await changeProduct(cache, 5000, commit("DELETE FROM products WHERE id = 5000"));
  assert.equal(await getProduct(cache, 5000), null);
  await assert.rejects(getProducts(cache, [7, BROKEN]), /ORIGIN/);
}

test("the ioredis recipe", async (t) => {
  const cache = await ioredisRecipe.connect(url);
  t.after(() => cache.disconnect());
  await follow(cache, ioredisRecipe);
});

test("the node-redis recipe", async (t) => {
  const cache = await nodeRedisRecipe.connect(url);
  t.after(() => cache.destroy());
  await follow(cache, nodeRedisRecipe);
});
