// Work that the callers of one key share. A caller shares only a round that starts after it arrived, since an earlier
// one could predate an invalidation. Each key has one round at a time, and only so many keys have one at once.
import { ShedError } from "./error.js";

/** @template T */
export class Rounds {
  #free;
  #timeout;
  /** @type {Map<string, { result: Promise<T>, start: () => void }>} Those that have not started, oldest first. */
  #waiting = new Map();
  /** @type {Set<string>} */
  #running = new Set();

  /**
   * @param {number} limit How many rounds may run at once.
   * @param {number} timeout How long a round waits for its turn.
   */
  constructor(limit, timeout) {
    this.#free = limit;
    this.#timeout = timeout;
  }

  /**
   * @param {string} key
   * @param {() => Promise<T>} work Unused if the caller joins another's round.
   * @returns {Promise<T>}
   */
  run(key, work) {
    const waiting = this.#waiting.get(key);
    if (waiting) return waiting.result;

    let start = () => {};
    const turn = new Promise((resolve, reject) => {
      const timer = setTimeout(() => {
        this.#waiting.delete(key);
        reject(new ShedError("TIMEOUT earlier loads did not end in time"));
      }, this.#timeout);
      start = () => resolve(clearTimeout(timer));
    });
    const result = turn.then(() => work().finally(() => this.#end(key)));
    this.#waiting.set(key, { result, start });
    this.#startNext();
    return result;
  }

  /** @param {string} key */
  #end(key) {
    this.#running.delete(key);
    this.#free += 1;
    this.#startNext();
  }

  #startNext() {
    for (const [key, { start }] of this.#waiting) {
      if (this.#free === 0) return;
      if (this.#running.has(key)) continue;
      this.#waiting.delete(key);
      this.#running.add(key);
      this.#free -= 1;
      start();
    }
  }
}
