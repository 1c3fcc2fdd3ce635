// An invalidation that doesn't reach the server is an error, and is sent again until it does. The old value may be
// in Redis, where it outlives the server.
import { hasCode, warn } from "./error.js";

/** @import { Connections } from "./connections.js" */

const MAX_UNSENT = 100_000;
const BATCH = 256;
const RETRY_MS = 250;

export class Invalidations {
  #connections;
  #command;
  /** @type {Set<string>} */
  #unsent = new Set();
  /** @type {NodeJS.Timeout | undefined} */
  #retry;

  /**
   * @param {Connections} connections
   * @param {"DEL" | "SHED.PURGE"} command
   */
  constructor(connections, command) {
    this.#connections = connections;
    this.#command = command;
  }

  /** @param {string[]} targets Keys or tags. */
  async send(targets) {
    if (targets.length === 0) return;
    try {
      await this.#connections.sendShared([this.#command, ...targets]);
    } catch (error) {
      if (hasCode(error, "CONNECTION")) this.#keep(targets, /** @type {Error} */ (error));
      throw error;
    }
  }

  close() {
    clearTimeout(this.#retry);
    if (this.#unsent.size > 0) warn(`${this.#unsent.size} invalidations never reached the server`);
    this.#unsent.clear();
  }

  /**
   * @param {string[]} targets
   * @param {Error} error
   */
  #keep(targets, error) {
    if (this.#unsent.size + targets.length > MAX_UNSENT) {
      error.message += ". This invalidation will not be sent again";
      return;
    }
    for (const target of targets) this.#unsent.add(target);
    this.#retry ??= setTimeout(() => this.#resend(), RETRY_MS).unref();
  }

  async #resend() {
    while (this.#unsent.size > 0) {
      const batch = [];
      for (const target of this.#unsent) if (batch.push(target) === BATCH) break;
      // Taken out first, so that one which fails again meanwhile is kept.
      for (const target of batch) this.#unsent.delete(target);
      // A command for each, so that one which the server refuses doesn't take the others with it.
      const outcomes = await Promise.allSettled(batch.map((target) => this.#sendAgain(target)));
      if (outcomes.some(({ status }) => status === "rejected")) {
        this.#retry?.refresh();
        return;
      }
    }
    this.#retry = undefined;
  }

  /** @param {string} target */
  async #sendAgain(target) {
    try {
      await this.#connections.sendShared([this.#command, target]);
    } catch (error) {
      if (!hasCode(error, "CONNECTION")) return warn(`an invalidation was refused: ${error}`);
      this.#unsent.add(target);
      throw error;
    }
  }
}
