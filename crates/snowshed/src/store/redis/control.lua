-- Starts the scripts on the control key, a hash that is kept or lost whole. Its fields are 'fleet'
-- (the format, epoch, ends of the log and each node's presence), 'generations' and 'permits:ORIGIN',
-- all MessagePack, and each record of the log under its index. Times are in microseconds.
-- KEYS: the control key.
-- ARGV: the fleet's channel; a random epoch (8 bytes), in case a new one must start; the longest
--   liveness that the caller has seen; then each script's own.
-- Push: 'e' when an epoch starts.

local channel = ARGV[1]

local function load(field)
  local packed = redis.call('HGET', KEYS[1], field)
  return packed and cmsgpack.unpack(packed)
end

local function save(field, value)
  redis.call('HSET', KEYS[1], field, cmsgpack.pack(value))
end

local function load_permits(origin)
  return load('permits:' .. origin) or {holders = {}, due = 0}
end

local fleet = load('fleet')
if fleet and fleet.format ~= FORMAT then
  return redis.error_reply('ERR this namespace is in format ' .. tostring(fleet.format) .. ', not ' .. FORMAT)
end
if not fleet or fleet.replication_id ~= replication_id then
  redis.call('UNLINK', KEYS[1])
  fleet = {
    format = FORMAT, replication_id = replication_id, epoch = ARGV[2], born = now,
    longest = fleet and fleet.longest or 0, head = 0, tail = 0, bytes = 0, present = {},
  }
  save('fleet', fleet)
  redis.call('PUBLISH', channel, 'e')
end
fleet.longest = math.max(fleet.longest, tonumber(ARGV[3]))
for node, ends in pairs(fleet.present) do
  if ends <= now then fleet.present[node] = nil end
end
local age = math.max(now - fleet.born, 0)
