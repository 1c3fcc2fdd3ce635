-- Reads each entry, or takes its lease if nobody holds it.
-- KEYS: the entries.
-- ARGV: the lease's length in ms, or 0 to only read; then for each key its stamp (8 bytes), token (8), the token that
--   filled a value which is not to count (8), and the failures seen by an earlier claim (1; 255 for none).
-- Reply, for each key: 0 leased; {1, filled by, life, value} hit; {2, token, remaining, failures} busy;
--   {3, error} failed; {4, error} leased after that failure.

local lease_until = now_ms + ARGV[1]
local only_reads = lease_until == now_ms

local function claim(i, entry, request)
  local stamp, token, rejected, seen = struct.unpack('<c8c8c8B', request)
  local slots, index = slots_of(entry, stamp)
  local slot = slots[index]
  if slot then
    if slot.token == token then return 0 end
    if slot.expires > now_ms and slot.filled_by ~= rejected then
      return {1, slot.filled_by, slot.expires - now_ms, slot.value}
    end
    if slot.failures > 0 and (seen ~= 255 and seen ~= slot.failures or slot.pause_until > now_ms) then
      return {3, slot.error}
    end
    if slot.token ~= NO_TOKEN and slot.lease_until > now_ms then
      if slot.has_waiters == 0 and not only_reads then
        slot.has_waiters = 1
        save(i, slots)
      end
      return {2, slot.token, slot.lease_until - now_ms, slot.failures}
    end
    table.remove(slots, index)
  else
    slot = {stamp = stamp, has_waiters = 0, failures = 0, filled_by = NO_TOKEN, pause_until = 0, expires = 0,
      error = '', value = ''}
    if #slots >= SLOTS then table.remove(slots, 1) end
  end
  if only_reads then return 0 end
  slot.token, slot.lease_until = token, lease_until
  slots[#slots + 1] = slot
  save(i, slots)
  return slot.failures > 0 and {4, slot.error} or 0
end

local replies = {}
for i = 1, #KEYS do replies[i] = claim(i, redis.call('GET', KEYS[i]), ARGV[i + 1]) end
return replies
