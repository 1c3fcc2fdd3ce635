export class ShedError extends Error {
  name = "ShedError";

  /** @param {string} message It begins with its code, as the server's errors do. */
  constructor(message) {
    super(message);
    this.code = message.split(" ", 1)[0];
  }
}

/**
 * @param {unknown} error
 * @param {string} code
 */
export function hasCode(error, code) {
  return error instanceof ShedError && error.code === code;
}

/** @param {string} message */
export function warn(message) {
  process.emitWarning(message, "SnowshedWarning");
}
