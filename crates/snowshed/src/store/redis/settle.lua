-- Ends each lease that is still held, leaves its outcome in the entry, and wakes its waiters.
-- KEYS: the entries.
-- ARGV: the fleet's channel; then three for each key:
--   a header, the stamp, the token and a zero byte, which is how the entry starts if nobody waits;
--   the life in ms;
--   an entry with one slot. That has a value if it is to fill, a failure if it is to fail, and neither
--   to release. Its has-waiters byte says that it is only for waiters, and its pause's end is the
--   latest that its value may end.
-- The headers are zeros unless that entry is ready to be stored as it is, which `fill.lua` then does.
-- Reply, for each key or once for all: 1 settled, 0 lost.
-- Push: 'w', then each key that had waiters (2 bytes for its length).

local awaited = {}

local function settle(i, slot, life, outcome)
  local for_waiters = outcome.has_waiters == 1
  local wanted = slot.has_waiters == 1 or not for_waiters
  if slot.has_waiters == 1 then awaited[#awaited + 1] = struct.pack('<Hc0', #KEYS[i], KEYS[i]) end
  slot.token, slot.has_waiters = NO_TOKEN, 0
  if outcome.filled_by ~= NO_TOKEN then
    slot.filled_by, slot.value, slot.failures, slot.error = outcome.filled_by, outcome.value, 0, ''
    if for_waiters then life = math.min(life, WAITERS_LIFE_MS) end
    slot.expires = wanted and math.min(now_ms + life, outcome.pause_until - 1) or 0
  elseif outcome.failures > 0 and wanted then
    slot.failures, slot.error = slot.failures % 250 + 1, outcome.error
    slot.pause_until = now_ms + (slot.failures > 1 and math.min(25 * 2 ^ (slot.failures - 1), 2000) or 0)
  end
end

local replies = {}
for i = 1, #KEYS do replies[i] = 1 end
for _, i in ipairs(unusual) do
  local stamp, token = struct.unpack('c8c8', ARGV[3 * i - 1], #header + 1)
  local slots, index = slots_of(redis.call('GET', KEYS[i]), stamp)
  if index and slots[index].token == token then
    settle(i, slots[index], tonumber(ARGV[3 * i]), (read_slot(ARGV[3 * i + 1], #header + 1)))
    save(i, slots)
  else
    replies[i] = 0
  end
end
if #awaited > 0 then redis.call('PUBLISH', ARGV[1], 'w' .. table.concat(awaited)) end
return replies
