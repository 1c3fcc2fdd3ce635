-- Each script is run after preludes, whose locals it sees as if they were globals.
std = "lua51"
max_line_length = 120
read_globals = {
  "redis", "struct", "cmsgpack", "KEYS", "ARGV",
  "FORMAT", "SLOTS", "LOG_RECORDS", "LOG_BYTES", "PAGE_BYTES", "GRACE_MS", "FAILURE_LIFE_MS", "WAITERS_LIFE_MS", "PLACE_IN_LINE",
  "RECALL_WAIT", "BARE_LEASE", "CATALOG_SIZE", "CATALOG_AGE", "MARK_BYTES", "MARK_CHUNK_BYTES", "replication_id", "now",
}

local folder = "crates/snowshed/src/store/redis/"
for _, prelude in ipairs {"primary", "entry", "control"} do
  files[folder .. prelude .. ".lua"] = {ignore = {"211"}}
end
for _, script in ipairs {"claim", "inspect", "extend", "settle"} do
  files[folder .. script .. ".lua"] = {
    read_globals = {"NO_TOKEN", "header", "now_ms", "read_slot", "slots_of", "save", "unusual"},
  }
end
for _, script in ipairs {"round", "renew", "read_log", "confirmed", "leave", "append", "last_report", "nodes", "permits"} do
  files[folder .. script .. ".lua"] = {
    globals = {"fleet"},
    read_globals = {
      "channel", "age", "load", "save", "load_permits", "present", "read_page", "read_catalog", "read_log",
      "awaited", "still_present", "without", "advance",
    },
  }
end
files[folder .. "round.lua"].ignore = {"211"}
