-- Adds a record to the log, and trims the log.
-- ARGV[4..]: the record; then each cache whose generation becomes this record's index.
-- Reply: epoch, index, age, longest, and each present node with the time that it has left.
-- Push: 'r', the epoch (8 bytes), the index (8) and the record.

local record = ARGV[4]
fleet.head, fleet.bytes = fleet.head + 1, fleet.bytes + #record
redis.call('HSET', KEYS[1], string.format('%d', fleet.head), record)
while fleet.head - fleet.tail > LOG_RECORDS or fleet.bytes > LOG_BYTES do
  fleet.tail = fleet.tail + 1
  local oldest = string.format('%d', fleet.tail)
  fleet.bytes = fleet.bytes - redis.call('HSTRLEN', KEYS[1], oldest)
  redis.call('HDEL', KEYS[1], oldest)
end
save('fleet', fleet)

if #ARGV > 4 then
  local generations = load('generations') or {}
  for i = 5, #ARGV do generations[ARGV[i]] = fleet.head end
  save('generations', generations)
end
redis.call('PUBLISH', channel, 'r' .. fleet.epoch .. struct.pack('<I8', fleet.head) .. record)

local present = {}
for node, ends in pairs(fleet.present) do present[#present + 1] = {node, ends - now} end
return {fleet.epoch, fleet.head, age, fleet.longest, present}
