-- Says what an entry holds under one stamp.
-- KEYS: the entry.
-- ARGV: the stamp (8 bytes).
-- Reply: {value, its life in ms or 0 for no value, 1 if leased, failures in a row, the last error}.

local slots, index = slots_of(redis.call('GET', KEYS[1]), ARGV[1])
local slot = slots[index]
if not slot then return {'', 0, 0, 0, ''} end
local life = math.max(slot.expires - now_ms, 0)
local is_leased = slot.token ~= NO_TOKEN and slot.lease_until > now_ms
return {life > 0 and slot.value or '', life, is_leased and 1 or 0, slot.failures, slot.error}
