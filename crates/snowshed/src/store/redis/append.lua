-- Adds a record to the log and trims the log, unless the writer has not read the whole catalog.
-- ARGV[4..]: the writer; the epoch (8 bytes) and index up to which it has read the catalog; the record;
--   then each cache whose generation becomes this record's index.
-- Reply: the epoch, and either what it has not read of the catalog, or the record's index, the time
--   until all presence has ended, the epoch's age and the longest liveness.

if ARGV[5] ~= fleet.epoch or tonumber(ARGV[6]) ~= fleet.catalog then
  save('fleet', fleet)
  return {fleet.epoch, read_catalog(ARGV[5], ARGV[6])}
end

local writer, record = ',' .. ARGV[4], ARGV[7]
fleet.head, fleet.bytes = fleet.head + 1, fleet.bytes + #record
redis.call('HSET', KEYS[1], string.format('%d', fleet.head), record)
while fleet.head - fleet.tail > LOG_RECORDS or fleet.bytes > LOG_BYTES do
  fleet.tail = fleet.tail + 1
  local oldest = string.format('%d', fleet.tail)
  fleet.bytes = fleet.bytes - redis.call('HSTRLEN', KEYS[1], oldest)
  redis.call('HDEL', KEYS[1], oldest)
end
if #ARGV > 7 then
  local generations = load('generations') or {}
  for i = 8, #ARGV do generations[ARGV[i]] = fleet.head end
  save('generations', generations)
end

if not string.find(fleet.next_writers, writer, 1, true) then fleet.next_writers = fleet.next_writers .. writer end
if fleet.confirmed == fleet.pushed or now >= fleet.round_ends then advance('') end
save('fleet', fleet)

local presence_left = fleet.confirmed < fleet.head and math.max(fleet.presence_ends - now, 0) or 0
return {fleet.epoch, fleet.head, presence_left, age, fleet.longest}
