-- Adds a record to the log and trims the log, unless the writer has not read the whole catalog.
-- ARGV[4..]: the writer; the epoch (8 bytes) and index up to which it has read the catalog; the record;
--   the tags and the families that it marks (8 bytes each); then each cache whose generation
--   becomes this record's index.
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
if #ARGV > 9 then
  local generations = load('generations') or {}
  for i = 10, #ARGV do generations[ARGV[i]] = fleet.head end
  save('generations', generations)
end

if ARGV[8] ~= '' then
  local field, marks = string.format('m%d', fleet.last_chunk), struct.pack('<I8I4c0', fleet.head, #ARGV[8], ARGV[8])
  local chunk = (redis.call('HGET', KEYS[1], field) or '') .. marks
  redis.call('HSET', KEYS[1], field, chunk)
  if #chunk >= MARK_CHUNK_BYTES then fleet.last_chunk = fleet.last_chunk + 1 end
  fleet.mark_bytes = fleet.mark_bytes + #marks
  while fleet.mark_bytes > MARK_BYTES do
    local oldest = string.format('m%d', fleet.first_chunk)
    fleet.first_chunk = fleet.first_chunk + 1
    fleet.mark_bytes = fleet.mark_bytes - redis.call('HSTRLEN', KEYS[1], oldest)
    redis.call('HDEL', KEYS[1], oldest)
  end
end
for at = 1, #ARGV[9], 8 do
  local family = string.sub(ARGV[9], at, at + 7)
  if redis.call('HSET', KEYS[1], 'f:' .. family, string.format('%d', fleet.head)) == 1 then
    redis.call('HSET', KEYS[1], 'families', (redis.call('HGET', KEYS[1], 'families') or '') .. family)
  end
end

if not string.find(fleet.next_writers, writer, 1, true) then fleet.next_writers = fleet.next_writers .. writer end
if fleet.confirmed == fleet.pushed or now >= fleet.round_ends then advance('') end
save('fleet', fleet)

local presence_left = fleet.confirmed < fleet.head and math.max(fleet.presence_ends - now, 0) or 0
return {fleet.epoch, fleet.head, presence_left, age, fleet.longest}
