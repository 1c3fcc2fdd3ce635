-- Ends each lease that is still held, leaves its outcome in the entry, and wakes its waiters.
-- KEYS: the entries.
-- ARGV: the fleet's channel; then three for each key:
--   a header, the stamp, the token and a zero byte, which is how the entry starts if nobody waits;
--   the life in ms;
--   an entry with one slot, whose kind is 0 to release and 8 to fail, whose has-waiters byte says that
--   it is only for waiters, and whose pause's end is the latest that it may end.
-- The headers are zeros unless that entry is ready to be stored as it is, which `fill.lua` then does.
-- Reply, for each key or once for all: 1 settled, 0 lost.
-- Push: 'w', then each key that had waiters (2 bytes for its length).

local FAIL = 8
local awaited = {}

local function settle(i, slot, life, outcome)
  local _, _, for_waiters, _, kind, _, ends, _, cause, value = struct.unpack(SLOT, outcome, #header + 1)
  local wanted = slot.has_waiters == 1 or for_waiters == 0
  if slot.has_waiters == 1 then awaited[#awaited + 1] = struct.pack('<Hc0', #KEYS[i], KEYS[i]) end
  slot.token, slot.has_waiters = NO_TOKEN, 0
  if kind == FAIL then
    if wanted then
      slot.failures, slot.error = slot.failures % 250 + 1, cause
      slot.pause_until = now_ms + (slot.failures > 1 and math.min(25 * 2 ^ (slot.failures - 1), 1000) or 0)
    end
  elseif kind > 0 then
    slot.kind, slot.value, slot.failures, slot.error = wanted and kind or 0, wanted and value or '', 0, ''
    slot.expires = math.min(now_ms + (for_waiters == 1 and math.min(life, WAITERS_LIFE_MS) or life), ends - 1)
  end
end

local replies = {}
for i = 1, #KEYS do replies[i] = 1 end
for _, i in ipairs(unusual) do
  local stamp, token = struct.unpack('c8c8', ARGV[3 * i - 1], #header + 1)
  local slots, index = slots_of(redis.call('GET', KEYS[i]), stamp)
  if index and slots[index].token == token then
    settle(i, slots[index], tonumber(ARGV[3 * i]), ARGV[3 * i + 1])
    save(i, slots)
  else
    replies[i] = 0
  end
end
if #awaited > 0 then redis.call('PUBLISH', ARGV[1], 'w' .. table.concat(awaited)) end
return replies
