-- Grants a node presence, adds its declarations to the catalog, takes its position as a report, and reads
-- the log and the catalog.
-- ARGV[4..]: the node, its name, the revision that it understands and its liveness; the epoch (8 bytes)
--   and index of its position in the log, and of that in the catalog; the number of declarations, and
--   those; then each origin and the permits that the node holds there.
-- Reply: epoch, head, the log, the confirmed index, whether its report is due, the catalog, the present
--   nodes end to end, now, age, longest, and the marks if the log had a gap.

local node, epoch, index = ARGV[4], ARGV[8], tonumber(ARGV[9])
local last_declaration = 12 + ARGV[12]

if not present()[node] then
  -- The old epoch may have granted it more since it sent this.
  local doubtful = epoch ~= fleet.epoch and epoch ~= string.rep('\0', 8)
  for i = last_declaration + 1, #ARGV, 2 do
    local permits = load_permits(ARGV[i])
    local serial = permits.holders[node] and permits.holders[node].serial or 0
    permits.holders[node] = {held = tonumber(ARGV[i + 1]), serial = serial, asked = now, doubtful = doubtful}
    save('permits:' .. ARGV[i], permits)
  end
  local nodes = load('nodes') or {}
  for other in pairs(nodes) do
    if not present()[other] then nodes[other] = nil end
  end
  nodes[node] = {name = ARGV[5], understands = tonumber(ARGV[6])}
  save('nodes', nodes)
end

for i = 13, last_declaration do
  if redis.call('HSET', KEYS[1], 'c:' .. redis.sha1hex(ARGV[i]), '') == 1 then
    fleet.catalog = fleet.catalog + 1
    redis.call('HSET', KEYS[1], string.format('c%d', fleet.catalog), ARGV[i])
  end
end

local waiting = still_present(awaited())
if epoch == fleet.epoch and index >= fleet.pushed then waiting = without(waiting, node) end
advance(waiting)

present()[node] = now + ARGV[7]
fleet.presence_ends = math.max(fleet.presence_ends, present()[node])
save('present', present())
save('fleet', fleet)

-- Whether any marks have been dropped, the chunks, and each family's last mark in the same layout.
local function read_marks()
  local chunks, last_marks, families = {}, {}, redis.call('HGET', KEYS[1], 'families') or ''
  for number = fleet.first_chunk, fleet.last_chunk do
    chunks[#chunks + 1] = redis.call('HGET', KEYS[1], string.format('m%d', number)) or nil
  end
  for at = 1, #families, 8 do
    local family = string.sub(families, at, at + 7)
    last_marks[#last_marks + 1] = struct.pack('<I8I4c0', redis.call('HGET', KEYS[1], 'f:' .. family), 8, family)
  end
  return {fleet.first_chunk > 1 and 1 or 0, chunks, last_marks}
end

local log = read_log(epoch, index)
local nodes = {}
for name in pairs(present()) do nodes[#nodes + 1] = name end
local report_due = string.find(awaited(), node, 1, true) and 1 or 0
return {
  fleet.epoch, fleet.head, log, fleet.confirmed, report_due, read_catalog(ARGV[10], ARGV[11]),
  table.concat(nodes), now, age, fleet.longest, log[1] == 1 and read_marks() or {0, {}, {}},
}
