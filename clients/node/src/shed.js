import { AsyncLocalStorage } from "node:async_hooks";

import { Claims } from "./claims.js";
import { Connections } from "./connections.js";
import { decode, encode } from "./entry.js";
import { ShedError, hasCode } from "./error.js";
import { Invalidations } from "./invalidations.js";
import { Rounds } from "./rounds.js";

export { ShedError };

/** @import * as api from "../index.js" */
/** @import { Right } from "./claims.js" */
/** @import { Entry } from "./entry.js" */
/**
 * @typedef {object} Load A loader that is running, or has run.
 * @property {string} key
 * @property {Load | undefined} outer
 * @property {Claims} claims Its own, so that it never queues behind callers who may be waiting for it.
 * @property {Set<string>} inherited The keys that it has read, and their tags.
 * @property {boolean} hasEnded
 *
 * @typedef {{ entry: Entry, bytes?: Buffer }} Loaded
 *
 * @typedef {object} Request
 * @property {string} key
 * @property {() => unknown} load
 * @property {NonNullable<api.LoadOptions<any>["tags"]>} tags
 * @property {Load | undefined} outer
 */

const MAX_CLAIMS = 64;
const MAX_CLAIMS_OF_A_LOAD = 16;
/** While the server is out of reach, nothing else bounds the load on the database. */
const MAX_DIRECT_LOADS = 16;
const MAX_KEY_BYTES = 1024;
/** The server's limit on a command, less room for a fill's other words. */
const MAX_FILL_BYTES = 16 * 1024 * 1024 - 1024;

/** @type {typeof api.connect} */
export function connect(url, options = {}) {
  return new Shed(url, options);
}

/** @implements {api.Shed} */
class Shed {
  #connections;
  #claims;
  #deletes;
  #purges;
  /** @type {Rounds<Loaded>} */
  #directLoads;
  #timeout;
  /** @type {AsyncLocalStorage<Load>} */
  #current = new AsyncLocalStorage();

  /**
   * @param {string} url
   * @param {api.ConnectOptions} options
   */
  constructor(url, { ca, timeout = 30_000 }) {
    if (!(timeout >= 1 && timeout < 2 ** 31)) throw new RangeError("`timeout` must be from 1 to 2147483647 ms");
    this.#timeout = timeout;
    this.#connections = new Connections(url, ca, timeout);
    this.#claims = new Claims(this.#connections, MAX_CLAIMS, timeout);
    this.#deletes = new Invalidations(this.#connections, "DEL");
    this.#purges = new Invalidations(this.#connections, "SHED.PURGE");
    this.#directLoads = new Rounds(MAX_DIRECT_LOADS, timeout);
  }

  /**
   * @template T
   * @param {string} key
   * @param {() => T | PromiseLike<T>} load
   * @param {api.LoadOptions<T>} options
   */
  async getOrSet(key, load, { tags = [] } = {}) {
    checkKey(key);
    if (typeof load !== "function") throw new TypeError("`load` must be a function");
    const current = this.#current.getStore();
    const outer = current?.hasEnded ? undefined : current;
    for (let running = outer; running && !running.hasEnded; running = running.outer) {
      if (running.key === key) throw new ShedError(`CYCLE the load of ${key} asks for its own key`);
    }
    const request = { key, load, tags, outer };
    // These hold also for an absence or a failure, which bring no tags of their own.
    for (const tag of [key, ...ownTags(request, undefined)]) outer?.inherited.add(tag);
    const entry = await this.#read(request);
    for (const tag of entry.tags) outer?.inherited.add(tag);
    return /** @type {api.Found<T>} */ (entry.value);
  }

  /** @param {string[]} keys */
  async invalidate(...keys) {
    keys.forEach(checkKey);
    await this.#deletes.send(keys);
  }

  /** @param {string[]} tags */
  async purge(...tags) {
    checkTags(tags);
    await this.#purges.send(tags);
  }

  close() {
    this.#deletes.close();
    this.#purges.close();
    this.#connections.close();
    // Node 20 and 22 would otherwise keep it for ever, and visit it for every promise of the process.
    this.#current.disable();
  }

  /**
   * @param {Request} request
   * @returns {Promise<Entry>}
   */
  async #read(request) {
    let found;
    try {
      found = await this.#find(request);
    } catch (error) {
      // The outer loads may hold every permit. This one then runs on its outer load's.
      const mayLoad = hasCode(error, "CONNECTION") || (request.outer && hasCode(error, "OVERLOADED"));
      if (!mayLoad) throw error;
    }
    if (!found) return this.#loadDirectly(request);
    return "token" in found ? this.#loadAndStore(request, found) : found;
  }

  /**
   * @param {Request} request
   * @returns {Promise<Entry | Right | undefined>} Nothing if the key keeps holding bytes that can't be read.
   */
  async #find({ key, outer }) {
    // A GET never waits for a load, so hits share a connection however many misses there are.
    const cached = await this.#connections.sendShared(["GET", key]);
    const hit = cached instanceof Buffer && decode(cached);
    if (hit) return hit;

    for (const isLastTry of [false, true]) {
      const answer = await (outer?.claims ?? this.#claims).claim(key);
      if (answer.kind === "load") return answer;
      if (answer.kind === "absent") return { value: undefined, tags: [] };
      const entry = decode(answer.bytes);
      if (entry || isLastTry) return entry;
      await this.invalidate(key);
    }
  }

  /**
   * Loads without the server, so nothing is stored.
   * @param {Request} request
   */
  async #loadDirectly(request) {
    // An inner load never queues, since those ahead of it may be waiting for it.
    if (request.outer) return (await this.#load(request)).entry;
    const { entry, bytes } = await this.#directLoads.run(request.key, () => this.#load(request));
    return bytes ? /** @type {Entry} */ (decode(bytes)) : entry;
  }

  /**
   * @param {Request} request
   * @param {Right} right
   */
  async #loadAndStore(request, { token, connection }) {
    try {
      const { entry, bytes } = await this.#load(request);
      try {
        const tags = ["TAGS", ...entry.tags];
        await connection.send(bytes ? ["SHED.FILL", token, bytes, ...tags] : ["SHED.ABSENT", token, ...tags]);
      } catch (error) {
        // Stored or not, the value is good for this caller.
        if (hasCode(error, "ERR")) throw error;
        connection.close();
      }
      return entry;
    } catch (error) {
      // The message goes to other callers and to the server's log, so it has only the error's name.
      const name = error instanceof Error ? error.name : "an error";
      await connection.send(["SHED.FAIL", token, `the loader threw ${name}`]).catch(() => connection.close());
      throw error;
    } finally {
      this.#connections.release(connection);
    }
  }

  /**
   * Runs the loader. Its caller gets the same copy as a later hit would, so that the two can't differ.
   * @param {Request} request
   * @returns {Promise<Loaded>}
   */
  async #load(request) {
    const { key, load, outer } = request;
    const claims = new Claims(this.#connections, MAX_CLAIMS_OF_A_LOAD, this.#timeout);
    /** @type {Load} */
    const running = { key, outer, claims, inherited: new Set(), hasEnded: false };
    let value;
    try {
      value = (await this.#current.run(running, async () => load())) ?? undefined;
    } finally {
      running.hasEnded = true;
      // Also when it throws, since the outer load may build its value from that.
      for (const tag of running.inherited) outer?.inherited.add(tag);
    }
    const tags = [...new Set([...ownTags(request, value), ...running.inherited])];
    // An absence has no bytes to keep inherited tags in, so one that has any is stored as a value.
    if (value === undefined && running.inherited.size === 0) return { entry: { value, tags } };
    const bytes = encode({ value, tags });
    const size = tags.reduce((sum, tag) => sum + Buffer.byteLength(tag) + 16, bytes.length);
    if (size > MAX_FILL_BYTES) throw new RangeError(`the value of ${key} and its tags are over 16 MiB`);
    return { entry: /** @type {Entry} */ (decode(bytes)), bytes };
  }
}

/**
 * @param {Request} request
 * @param {unknown} value
 */
function ownTags({ tags }, value) {
  if (typeof tags !== "function") return checkTags(tags);
  return value === undefined ? [] : checkTags(tags(value));
}

/** @param {readonly string[]} tags */
function checkTags(tags) {
  if (!Array.isArray(tags) || !tags.every(isText)) throw new TypeError("tags must be strings of valid Unicode");
  return tags;
}

/** @param {string} key */
function checkKey(key) {
  if (!isText(key)) throw new TypeError("a key must be a string of valid Unicode, like CACHE:KEY");
  // The server would answer that such a key has no value.
  if (Buffer.byteLength(key) > MAX_KEY_BYTES) throw new RangeError(`a key can have ${MAX_KEY_BYTES} bytes at most`);
}

/**
 * UTF-8 would spell all lone surrogates alike.
 * @param {unknown} text
 */
function isText(text) {
  return typeof text === "string" && !/\p{Surrogate}/u.test(text);
}
