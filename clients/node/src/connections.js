// Connections to the server. None reconnects or resends by itself, since a right to load ends with its connection.
// A ping each second tells a server that has gone silent from one that is waiting for a load.
import { isIP } from "node:net";

import { Redis, ReplyError } from "ioredis";

import { ShedError, hasCode, warn } from "./error.js";

/** @import { RedisOptions } from "ioredis" */
/** @typedef {[name: string, ...args: (string | Buffer)[]]} Command */

const MAX_IDLE = 64;
const PING_MS = 1000;
/** Counted in turns of the timer, so that a blocked event loop is not taken for a silent server. */
const MAX_UNANSWERED_TICKS = 5;
const SILENCE = "CONNECTION to snowshed failed: it does not answer";

export class Connection {
  #redis;
  /** @type {Error | undefined} Why it closed: ioredis tells the commands only that it did. */
  #failure;
  isOpen = true;

  /**
   * @param {RedisOptions} options
   * @param {() => void} onClose
   */
  constructor(options, onClose) {
    this.#redis = new Redis(options);
    this.#redis.on("error", (error) => (this.#failure = error));
    this.#redis.on("end", () => {
      this.isOpen = false;
      onClose();
    });
  }

  /**
   * @param {Command} command
   * @returns {Promise<unknown>}
   */
  async send([name, ...args]) {
    try {
      return await this.#redis.callBuffer(name, args);
    } catch (error) {
      // Only the message is kept: ioredis's error holds its command, which may be AUTH with the token.
      const cause = this.#failure ?? /** @type {NodeJS.ErrnoException} */ (error);
      if (cause instanceof ReplyError && !cause.message.startsWith("ERR max number of clients")) {
        throw new ShedError(cause.message);
      }
      this.close();
      // Only a claim has a reason to take long.
      if (name === "SHED.CLAIM" && cause.message === "Command timed out") {
        throw new ShedError("TIMEOUT snowshed did not answer in time");
      }
      throw new ShedError(`CONNECTION to snowshed failed: ${cause.message || ("code" in cause && cause.code)}`);
    }
  }

  close() {
    if (this.isOpen) this.#redis.disconnect();
    this.isOpen = false;
  }
}

export class Connections {
  #options;
  /** @type {Set<Connection>} */
  #all = new Set();
  /** @type {Set<Connection>} */
  #idle = new Set();
  /** @type {Map<string, Connection>} */
  #shared = new Map();
  #isClosed = false;
  /** @type {NodeJS.Timeout | undefined} */
  #watch;
  /** @type {number | undefined} How long the ping that is under way has taken. */
  #unansweredTicks;
  /** While it is, calls fail at once. */
  #isSilent = false;
  #hasWarned = false;

  /**
   * @param {string} url
   * @param {string | Uint8Array | undefined} ca
   * @param {number} timeout
   */
  constructor(url, ca, timeout) {
    const parts = URL.canParse(url) ? new URL(url) : undefined;
    if (!parts?.hostname || !["redis:", "rediss:"].includes(parts.protocol)) {
      throw new TypeError("snowshed's URL must be like redis://:TOKEN@HOST:6380, or rediss:// for TLS");
    }
    const isTls = parts.protocol === "rediss:";
    if (ca && !isTls) throw new TypeError("`ca` needs a rediss:// URL");
    const host = parts.hostname.replace(/^\[|\]$/g, "");
    /** @type {RedisOptions} */
    this.#options = {
      host,
      port: Number(parts.port || 6380),
      username: decodeURIComponent(parts.username),
      password: decodeURIComponent(parts.password),
      tls: isTls ? { ca: ca && Buffer.from(ca), servername: isIP(host) ? undefined : host } : undefined,
      protocol: 2,
      connectTimeout: timeout,
      commandTimeout: timeout,
      keepAlive: 10_000,
      disconnectTimeout: 0,
      retryStrategy: null,
      enableReadyCheck: false,
      disableClientInfo: true,
    };
  }

  /**
   * Sends a command on the connection that all commands of its name share. So reads never wait behind invalidations.
   * @param {Command} command
   */
  sendShared(command) {
    return this.#twiceIfLost(() => this.#sharedFor(command[0]).send(command));
  }

  /**
   * Sends a command on a connection of its own, which is the caller's to release.
   * @param {Command} command
   */
  sendAlone(command) {
    return this.#twiceIfLost(async (isRetry) => {
      const [idle] = this.#idle;
      const connection = idle?.isOpen && !isRetry ? idle : this.#open();
      this.#idle.delete(connection);
      try {
        return { connection, reply: await connection.send(command) };
      } catch (error) {
        this.release(connection);
        throw error;
      }
    });
  }

  /** @param {Connection} connection */
  release(connection) {
    if (connection.isOpen && this.#idle.size < MAX_IDLE) this.#idle.add(connection);
    else connection.close();
  }

  close() {
    this.#isClosed = true;
    clearInterval(this.#watch);
    for (const connection of this.#all) connection.close();
  }

  /**
   * A connection may have died while it was idle. Reads, claims and invalidations are all safe to send again.
   * @template T
   * @param {(isRetry: boolean) => Promise<T>} send
   * @returns {Promise<T>}
   */
  async #twiceIfLost(send, isRetry = false) {
    try {
      if (this.#isSilent && !this.#isClosed) throw new ShedError(SILENCE);
      return await send(isRetry);
    } catch (error) {
      if (!hasCode(error, "CONNECTION")) throw error;
      if (!isRetry) return this.#twiceIfLost(send, true);
      if (!this.#hasWarned) warn(`${/** @type {Error} */ (error).message}. Until it is back, nothing is cached`);
      this.#hasWarned = true;
      throw error;
    }
  }

  async #tick() {
    if (this.#unansweredTicks === undefined) {
      this.#unansweredTicks = 0;
      const reply = await this.#sharedFor("PING").send(["PING"]).catch((error) => error);
      if (!hasCode(reply, "CONNECTION")) this.#isSilent = this.#hasWarned = false;
      this.#unansweredTicks = undefined;
    } else if (++this.#unansweredTicks >= MAX_UNANSWERED_TICKS) {
      this.#isSilent = true;
      for (const connection of this.#all) connection.close();
    }
  }

  /** @param {string} name */
  #sharedFor(name) {
    let connection = this.#shared.get(name);
    if (!connection?.isOpen) this.#shared.set(name, (connection = this.#open()));
    return connection;
  }

  #open() {
    if (this.#isClosed) throw new ShedError("CLOSED this client of snowshed has been closed");
    this.#watch ??= setInterval(() => this.#tick(), PING_MS).unref();
    const connection = new Connection(this.#options, () => {
      this.#all.delete(connection);
      this.#idle.delete(connection);
    });
    this.#all.add(connection);
    return connection;
  }
}
