-- Follows control.lua in the scripts that can end a round or start one.
-- Push, to all: 'r', the epoch (8 bytes), the indexes after which and at which the round's records
--   lie (8 each), then each record (4 bytes for its length).
-- Push, on the channel of each writer whose round has ended with none to follow: 'c', the epoch (8
--   bytes) and the confirmed index (8).

local NODE = ',(%x+)'

-- The nodes that the round under way waits for, as the field 'round' lists them.
local function awaited()
  return string.sub(redis.call('HGET', KEYS[1], 'round') or '', 17)
end

local function still_present(nodes)
  return (string.gsub(nodes, NODE, function(node) return not present()[node] and '' end))
end

local function without(nodes, node)
  return (string.gsub(nodes, ',' .. node, ''))
end

local function start_round(nodes)
  local message = {'r', fleet.epoch, struct.pack('<I8I8', fleet.pushed, fleet.head)}
  for _, record in ipairs(fleet.pushed >= fleet.tail and read_page('', fleet.pushed, fleet.head) or {}) do
    message[#message + 1] = struct.pack('<I4c0', #record, record)
  end
  redis.call('PUBLISH', channel, table.concat(message))
  redis.call('HSET', KEYS[1], 'round', struct.pack('<c8I8', fleet.epoch, fleet.head) .. nodes)
  -- A node gets presence beyond this time only by applying the whole log as it is by then.
  fleet.round_ends = fleet.presence_ends
  fleet.pushed, fleet.round_writers, fleet.next_writers = fleet.head, fleet.next_writers, ''
end

-- Moves the rounds on, given the nodes that the present one still waits for. The caller saves `fleet`.
local function advance(nodes)
  if nodes ~= '' and now < fleet.round_ends then
    redis.call('HSET', KEYS[1], 'round', struct.pack('<c8I8', fleet.epoch, fleet.pushed) .. nodes)
    return
  end
  if fleet.confirmed == fleet.head then return end
  fleet.confirmed = fleet.pushed
  if fleet.head > fleet.pushed and next(present()) then
    local all = {''}
    for node in pairs(present()) do all[#all + 1] = node end
    return start_round(table.concat(all, ','))
  end
  fleet.confirmed, fleet.pushed = fleet.head, fleet.head
  redis.call('HDEL', KEYS[1], 'round')
  local message = struct.pack('<c1c8I8', 'c', fleet.epoch, fleet.confirmed)
  local writers = {}
  for writer in string.gmatch(fleet.round_writers .. fleet.next_writers, NODE) do writers[writer] = true end
  for writer in pairs(writers) do redis.call('PUBLISH', channel .. '/' .. writer, message) end
  fleet.round_writers, fleet.next_writers = '', ''
end
