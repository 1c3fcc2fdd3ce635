-- Ends each lease that is still held, leaves its outcome in the entry, and wakes its waiters.
-- KEYS: the entries.
-- ARGV: the fleet's channel; then for each key its stamp (8 bytes), token (8), ending (1: a kind as in
--   a slot, 0 to release, 8 to fail), whether it is only for waiters (1), the life in ms (6), the
--   latest that it may end (6), and the value or error (4 for its length).
-- Reply, for each key: 1 settled, 0 lost.
-- Push: 'w', then each key that had waiters (2 bytes for its length).

local FAIL = 8
local bare_length = #header + 16 + #bare_lease(0)
local awaited = {}

local function settle(i, entry, stamp, token, ending, for_waiters, life, bytes)
  local slots, index = slots_of(entry, stamp)
  local slot = slots[index]
  if not slot or slot.token ~= token then return 0 end
  local wanted = slot.has_waiters == 1 or for_waiters == 0
  if slot.has_waiters == 1 then awaited[#awaited + 1] = struct.pack('<Hc0', #KEYS[i], KEYS[i]) end
  slot.token, slot.has_waiters = NO_TOKEN, 0
  if ending == FAIL then
    if wanted then
      slot.failures, slot.error = slot.failures % 250 + 1, bytes
      slot.pause_until = now_ms + (slot.failures > 1 and math.min(25 * 2 ^ (slot.failures - 1), 1000) or 0)
    end
  elseif ending > 0 then
    slot.kind, slot.value, slot.failures, slot.error = wanted and ending or 0, wanted and bytes or '', 0, ''
    slot.expires = now_ms + (for_waiters == 1 and math.min(life, WAITERS_LIFE_MS) or life)
  end
  save(i, slots)
  return 1
end

local replies = {}
for i = 1, #KEYS do
  local stamp, token, ending, for_waiters, life, ends, bytes = struct.unpack('<c8c8BBI6I6I4c0', ARGV[i + 1])
  if now_ms + life >= ends then life = math.max(ends - now_ms - 1, 0) end
  local entry = redis.call('GET', KEYS[i])
  -- The usual case, at half the cost: a fill of an entry that holds only this lease, with no waiters.
  if ending > 0 and ending < FAIL and for_waiters == 0 and life > 0 and entry and #entry == bare_length
    and string.find(entry, header .. stamp .. token .. '\0', 1, true) == 1
  then
    local filled = struct.pack('<c0c8c8BBBI6I6I6HI4c0',
      header, stamp, NO_TOKEN, 0, 0, ending, 0, 0, now_ms + life, 0, #bytes, bytes)
    redis.call('SET', KEYS[i], filled, 'PX', string.format('%d', life))
    replies[i] = 1
  else
    replies[i] = settle(i, entry, stamp, token, ending, for_waiters, life, bytes)
  end
end
if #awaited > 0 then redis.call('PUBLISH', ARGV[1], 'w' .. table.concat(awaited)) end
return replies
