-- Takes a node off the list of those that the round under way waits for. Every node runs this in every
-- round, so it comes before the preludes and needs none of them. It confirms nothing, so it needn't ask
-- which primary this is. Only the last node goes on, to `last_report.lua`.
-- ARGV[4..]: the node; the epoch (8 bytes) and index up to which it has applied the log.

do
  local round = redis.call('HGET', KEYS[1], 'round')
  if not round then return 1 end
  local epoch, index = struct.unpack('<c8I8', round)
  local first, last = string.find(round, ',' .. ARGV[4], 17, true)
  if not first or epoch ~= ARGV[5] or tonumber(ARGV[6]) < index then return 1 end
  if first > 17 or last < #round then
    redis.call('HSET', KEYS[1], 'round', string.sub(round, 1, first - 1) .. string.sub(round, last + 1))
    return 1
  end
end
