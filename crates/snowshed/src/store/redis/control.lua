-- Starts the scripts on the control key, a hash that is kept or lost whole. Times are in microseconds,
-- and a node is named by 16 hexadecimal digits. Its fields are:
--   'fleet'          MessagePack: the format, the epoch, and the ends of the log, rounds, catalog and marks
--   'present'        MessagePack: when each node's presence ends
--   'nodes'          MessagePack: each node's name, and the revision of the format that it understands
--   'generations'    MessagePack: each cache's generation
--   'permits:ORIGIN' MessagePack: see permits.lua
--   'round'          only while one is under way: the epoch (8 bytes), the index at which it ends (8),
--                    and a comma and the name of each node that has not reported yet
--   INDEX            a record of the log
--   'c' INDEX        a declaration of the catalog; 'c:' and its SHA-1 says that the catalog has it
--   'm' NUMBER       a chunk of marks: each record's index (8 bytes), its marks' length (4), and those (8 each)
--   'f:' FAMILY      the index of a family's last mark; 'families' lists them all (8 bytes each)
-- Scripts keep whatever they don't know of in these, so a later release can add to them.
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
if fleet and fleet.format > FORMAT then
  return redis.error_reply('ERR this namespace is in format ' .. fleet.format .. ', not ' .. FORMAT)
end
-- A key of format 1 is converted in the same way as one that can't be trusted: its nodes are on no
-- list of the new epoch, so writers wait out the longest presence that they may have.
if not fleet or fleet.format < FORMAT or fleet.replication_id ~= replication_id
  or fleet.catalog > CATALOG_SIZE and now - fleet.born > CATALOG_AGE then
  redis.call('UNLINK', KEYS[1])
  fleet = {
    format = FORMAT, replication_id = replication_id, epoch = ARGV[2], born = now,
    longest = fleet and fleet.longest or 0, head = 0, tail = 0, bytes = 0, catalog = 0, presence_ends = 0,
    confirmed = 0, pushed = 0, round_ends = 0, round_writers = '', next_writers = '',
    first_chunk = 1, last_chunk = 1, mark_bytes = 0,
  }
  save('fleet', fleet)
  redis.call('PUBLISH', channel, 'e')
end
fleet.longest = math.max(fleet.longest, tonumber(ARGV[3]))
local age = math.max(now - fleet.born, 0)

-- When each present node's presence ends. It is read only when needed, since it grows with the fleet.
local presence
local function present()
  if not presence then
    presence = load('present') or {}
    for node, ends in pairs(presence) do
      if ends <= now then presence[node] = nil end
    end
  end
  return presence
end

-- The fields named by `prefix` and each index after `from`, up to `to` or a page's worth.
local function read_page(prefix, from, to)
  local items, bytes = {}, 0
  while from + #items < to and bytes < PAGE_BYTES do
    items[#items + 1] = redis.call('HGET', KEYS[1], string.format('%s%d', prefix, from + #items + 1))
    bytes = bytes + #items[#items]
  end
  return items
end

-- The declarations after a position in the catalog, and the index of the last of them.
local function read_catalog(epoch, index)
  local from = epoch == fleet.epoch and math.min(tonumber(index), fleet.catalog) or 0
  local declarations = read_page('c', from, fleet.catalog)
  return {declarations, from + #declarations}
end

-- {0, the records after a position in the log}, or if they are gone {1, each cache's name and generation}.
local function read_log(epoch, index)
  local from = tonumber(index)
  if epoch == fleet.epoch and from >= fleet.tail and from <= fleet.head then
    return {0, read_page('', from, fleet.head)}
  end
  local generations = {}
  for cache, generation in pairs(load('generations') or {}) do
    generations[#generations + 1] = {cache, generation}
  end
  return {1, generations}
end
