// Each claim has a connection to itself, so no reply is ever held back behind one that waits.
import { Rounds } from "./rounds.js";

/** @import { Connection, Connections } from "./connections.js" */
/**
 * @typedef {{ kind: "load", token: Buffer, connection: Connection, isTaken: boolean }} Right
 * @typedef {{ kind: "hit", bytes: Buffer } | { kind: "absent" } | Right} Answer
 */

export class Claims {
  #connections;
  /** @type {Rounds<Answer>} */
  #rounds;

  /**
   * @param {Connections} connections
   * @param {number} limit How many claims may wait at the server.
   * @param {number} timeout How long the others wait for their turn.
   */
  constructor(connections, limit, timeout) {
    this.#connections = connections;
    this.#rounds = new Rounds(limit, timeout);
  }

  /** @param {string} key */
  async claim(key) {
    for (;;) {
      const answer = await this.#rounds.run(key, () => this.#send(key));
      if (answer.kind !== "load") return answer;
      // One caller loads. The rest claim again, so that the server decides how long they wait.
      if (!answer.isTaken) {
        answer.isTaken = true;
        return answer;
      }
    }
  }

  /**
   * @param {string} key
   * @returns {Promise<Answer>}
   */
  async #send(key) {
    const { connection, reply } = await this.#connections.sendAlone(["SHED.CLAIM", key]);
    const [kind, bytes] = /** @type {[Buffer, Buffer]} */ (reply);
    if (`${kind}` === "load") return { kind: "load", token: bytes, connection, isTaken: false };
    this.#connections.release(connection);
    return `${kind}` === "hit" ? { kind: "hit", bytes } : { kind: "absent" };
  }
}
