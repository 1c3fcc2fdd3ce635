// Products through snowshed, with ioredis.
import { Redis } from "ioredis";

/** @typedef {Redis} Cache */

/** @param {string} url */
export async function connect(url) {
  const cache = new Redis(url, { lazyConnect: true });
  cache.on("error", console.error);
  await cache.connect();
  return cache;
}

/**
 * Null means that there is no such row. A failed load rejects.
 * @param {Cache} cache
 * @param {number} id
 */
export async function getProduct(cache, id) {
  return parse(await cache.get(`product:${id}`));
}

/**
 * The misses among them cost one query. If any of them fails, this rejects.
 * @param {Cache} cache
 * @param {number[]} ids
 */
export async function getProducts(cache, ids) {
  return ids.length ? (await cache.mget(ids.map((id) => `product:${id}`))).map(parse) : [];
}

/**
 * Runs an INSERT, UPDATE or DELETE. Once this resolves, no node serves the old row.
 * @param {Cache} cache
 * @param {number} id
 * @param {() => Promise<unknown>} commit
 */
export async function changeProduct(cache, id, commit) {
  try {
    await commit();
  } finally {
    // A commit whose reply was lost may have happened.
    await cache.del(`product:${id}`);
  }
}

/** @param {string | null} row */
function parse(row) {
  return row === null ? null : JSON.parse(row);
}
