-- Starts the scripts on entries. An entry is a string: the format (1 byte), the start of the
-- replication id (12), and a slot for each stamp, the most recently leased last. A slot is, in little
-- endian: stamp (8), the lease's token (8, zeros for none), has waiters (1), failures (1), the token of
-- the lease that left the value (8), then the lease's end, the pause's end and the value's expiry (6
-- each, in milliseconds), the error (2 for its length) and the value (4 for its length).

local SLOT = '<c8c8BBc8I6I6I6Hc0I4c0'
local NO_TOKEN = '\0\0\0\0\0\0\0\0'
local header = string.char(FORMAT) .. replication_id
local now_ms = math.floor(now / 1000)

local function needed_until(slot)
  return math.max(
    slot.expires,
    slot.token ~= NO_TOKEN and slot.lease_until + GRACE_MS or 0,
    slot.failures > 0 and slot.pause_until + FAILURE_LIFE_MS or 0)
end

-- The slot that starts at `at`, and where the next one does.
local function read_slot(entry, at)
  local s = {}
  s.stamp, s.token, s.has_waiters, s.failures, s.filled_by, s.lease_until, s.pause_until, s.expires,
    s.error, s.value, at = struct.unpack(SLOT, entry, at)
  return s, at
end

local function parse(entry)
  local slots, at = {}, #header + 1
  while at <= #entry do
    local s
    s, at = read_slot(entry, at)
    if needed_until(s) > now_ms then slots[#slots + 1] = s end
  end
  return slots
end

-- The slots of an entry, and the index of the one for `stamp`. An entry has none if it is damaged,
-- of another format, or written under another primary.
local function slots_of(entry, stamp)
  if type(entry) ~= 'string' or string.sub(entry, 1, #header) ~= header then return {} end
  local whole, slots = pcall(parse, entry)
  if not whole then return {} end
  for index, slot in ipairs(slots) do
    if slot.stamp == stamp then return slots, index end
  end
  return slots
end

local function save(i, slots)
  local parts, last = {header}, now_ms
  for _, s in ipairs(slots) do
    local needed = needed_until(s)
    if needed > now_ms then
      last = math.max(last, needed)
      parts[#parts + 1] = struct.pack(SLOT, s.stamp, s.token, s.has_waiters, s.failures, s.filled_by,
        s.lease_until, s.pause_until, s.expires, #s.error, s.error, #s.value, s.value)
    end
  end
  if #parts == 1 then return redis.call('DEL', KEYS[i]) end
  return redis.call('SET', KEYS[i], table.concat(parts), 'PX', string.format('%d', last - now_ms))
end
