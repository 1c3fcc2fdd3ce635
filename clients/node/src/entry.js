// What is stored for a key. The server doesn't tell readers a value's tags, so they are kept beside it for the
// values that are built from it.
import { deserialize, serialize } from "node:v8";

const FORMAT = "snowshed-node/1";

/** @typedef {{ value: unknown, tags: readonly string[] }} Entry */

/** @param {Entry} entry */
export function encode({ value, tags }) {
  return serialize([FORMAT, value, tags]);
}

/**
 * A copy of its own, or nothing if these bytes are not an entry that this Node can read.
 * @param {Buffer} bytes
 * @returns {Entry | undefined}
 */
export function decode(bytes) {
  try {
    // Buffers in the value would otherwise be views of bytes that other callers have too.
    const [format, value, tags] = deserialize(Buffer.from(bytes));
    return format === FORMAT ? { value, tags } : undefined;
  } catch {
    return undefined;
  }
}
