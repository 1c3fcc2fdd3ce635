-- Records the permits that a node still holds at an origin, and grants it more. Permits last as long
-- as their node's presence. While another node waits, none gets more than an equal share, and those
-- that have waited longer have one each set aside.
-- ARGV[4..]: origin, node, the node's epoch (8 bytes), serial, held, wanted, max_concurrency, and the
--   rate's interval (0 for no rate) and burst.
-- Reply: the number granted, or -1 if the node is not present in that epoch or the request came late.
-- Push, on the channel of the node that is next in line: 'p'.

local origin, node, serial = ARGV[4], ARGV[5], tonumber(ARGV[7])
local held, wanted, limit = tonumber(ARGV[8]), tonumber(ARGV[9]), tonumber(ARGV[10])
local interval, burst = tonumber(ARGV[11]), tonumber(ARGV[12])
local permits = load_permits(origin)
local own = permits.holders[node]
if ARGV[6] ~= fleet.epoch or not fleet.present[node] or own and own.serial >= serial then return -1 end

local function waiting(holder)
  return holder and holder.asked + PLACE_IN_LINE > now and holder.waiting
end

local since = waiting(own) or now
local free, busy, contended = limit - held, 1, false
permits.holders[node] = nil
for other, holder in pairs(permits.holders) do
  if fleet.present[other] then
    free = free - (holder.doubtful and age < fleet.longest and limit or holder.held)
    if holder.held > 0 or waiting(holder) then busy = busy + 1 end
    if waiting(holder) then contended = true end
  else
    permits.holders[other] = nil
  end
end
if interval > 0 then free = math.min(free, burst - math.ceil(math.max(permits.due - now, 0) / interval)) end

local share = contended and math.ceil(limit / busy) or limit
local ahead, next_node, next_since = 0, nil, math.huge
for other, holder in pairs(permits.holders) do
  -- A node that has its share could take nothing, and would only wake this one in turn.
  local other_since = holder.held < share and waiting(holder) or math.huge
  if other_since < since then ahead = ahead + 1 end
  if other_since < next_since then next_node, next_since = other, other_since end
end
local granted = math.max(math.min(wanted, free - ahead, share - held), 0)
permits.due = math.max(permits.due, now) + granted * interval
permits.holders[node] = {
  held = held + granted, serial = serial, asked = now,
  waiting = granted < wanted and (granted > 0 and now or since) or nil,
}
save('permits:' .. origin, permits)
if next_node and free > granted then redis.call('PUBLISH', channel .. '/' .. next_node, 'p') end
return granted
