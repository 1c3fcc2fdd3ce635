// One of several processes. Its 50 callers ask for one key, and a loader runs until the parent gives it a value.
import { once } from "node:events";

import { connect } from "snowshed";

const [url, key] = process.argv.slice(2);
const shed = connect(url);

async function load() {
  process.send?.("loading");
  const [value] = await once(process, "message");
  return value;
}

const calls = Array.from({ length: 50 }, () => shed.getOrSet(key, load));
// Reads are answered in order, so all 50 have missed by the end of this one.
await shed.getOrSet("film:warm", () => true);
process.send?.("waiting");
const values = await Promise.all(calls);
shed.close();
process.send?.(values, () => process.disconnect?.());
