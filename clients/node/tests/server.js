// A server of the tests' own, from the binary that SNOWSHED_BIN names.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

export const TOKEN = "cor/ni:ce@%";

const CONFIG = `
  [origin.app]
  url = "client://"
  timeout = "1m"
  queue_wait = "1m"
  [cache.film]
  origin = "app"
  [cache.page]
  origin = "app"
  [origin.narrow]
  url = "client://"
  max_concurrency = 1
  queue_wait = "300ms"
  [cache.narrow]
  origin = "narrow"
  [origin.hasty]
  url = "client://"
  timeout = "500ms"
  [cache.hasty]
  origin = "hasty"
  [caller.app]
  token = "${TOKEN}"
  can = ["read", "fill", "invalidate"]
`;

export async function serve({ port = 0, more = "" } = {}) {
  const folder = mkdtempSync(join(tmpdir(), "snowshed-"));
  const config = join(folder, "snowshed.toml");
  writeFileSync(config, CONFIG + more);
  const args = ["serve", "--config", config, "--resp-port", `${port}`, "--http-port", "0"];
  const server = spawn(process.env.SNOWSHED_BIN ?? assert.fail("set SNOWSHED_BIN"), args);
  const exited = once(server, "exit").then(() => rmSync(folder, { recursive: true }));
  process.once("exit", () => server.kill("SIGKILL"));
  let log = "";
  for await (const line of createInterface(server.stderr)) {
    log += `${line}\n`;
    if (line.includes("ready")) break;
  }
  server.stderr.resume();
  port = Number(/resp\S*127\.0\.0\.1:(\d+)/.exec(log)?.[1] ?? assert.fail(log));
  const kill = () => (server.kill("SIGKILL"), exited);
  return { port, process: server, url: `redis://:${encodeURIComponent(TOKEN)}@127.0.0.1:${port}`, kill };
}
