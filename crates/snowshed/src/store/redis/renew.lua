-- Grants a node presence, and reads the log.
-- ARGV[4..]: the epoch (8 bytes) and index to read after; the node (empty to only read); its liveness;
--   then each origin and the permits that the node holds there.
-- Reply: epoch, head, the present nodes end to end, now, age, longest, and either 0 and the records,
--   or 1 (a gap) and each cache's name and generation.

local from, node = tonumber(ARGV[5]), ARGV[6]
if node ~= '' then
  if not fleet.present[node] then
    -- The old epoch may have granted it more since it sent this.
    local doubtful = ARGV[4] ~= fleet.epoch and ARGV[4] ~= string.rep('\0', 8)
    for i = 8, #ARGV, 2 do
      local permits = load_permits(ARGV[i])
      local serial = permits.holders[node] and permits.holders[node].serial or 0
      permits.holders[node] = {held = tonumber(ARGV[i + 1]), serial = serial, asked = now, doubtful = doubtful}
      save('permits:' .. ARGV[i], permits)
    end
  end
  fleet.present[node] = now + ARGV[7]
  save('fleet', fleet)
end

local nodes = {}
for name in pairs(fleet.present) do nodes[#nodes + 1] = name end

local gap = ARGV[4] ~= fleet.epoch or from < fleet.tail or from > fleet.head
local items, bytes = {}, 0
if gap then
  for cache, generation in pairs(load('generations') or {}) do items[#items + 1] = {cache, generation} end
else
  while from + #items < fleet.head and bytes < PAGE_BYTES do
    items[#items + 1] = redis.call('HGET', KEYS[1], string.format('%d', from + #items + 1))
    bytes = bytes + #items[#items]
  end
end
return {fleet.epoch, fleet.head, table.concat(nodes), now, age, fleet.longest, gap and 1 or 0, items}
