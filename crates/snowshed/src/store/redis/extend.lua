-- Moves the end of each lease that is still held.
-- KEYS: the entries.
-- ARGV: the lease's length in ms; then for each key its stamp (8 bytes) and token (8).
-- Reply, for each key: 1 extended, 0 lost.

local replies = {}
for i = 1, #KEYS do
  local stamp, token = struct.unpack('c8c8', ARGV[i + 1])
  local slots, index = slots_of(redis.call('GET', KEYS[i]), stamp)
  replies[i] = index and slots[index].token == token and 1 or 0
  if replies[i] == 1 then
    slots[index].lease_until = now_ms + ARGV[1]
    save(i, slots)
  end
end
return replies
