-- Records the permits that a node still holds at an origin, and grants it more. Permits last as long
-- as their node's presence. `embedded/permits.rs` does the same, and gives the reasons for each step.
-- ARGV[4..]: origin, node, the node's epoch (8 bytes), serial, the permits that it keeps for open
--   connections, 1 if it has several caches there, max_concurrency, and the rate's interval (0 for no
--   rate) and burst; then each lane, the permits that it holds there and those that it wants.
-- Reply: how many idle connections to close, then the number granted in each lane; or nothing if the
--   node is not present in that epoch or the request came late.
-- Push, on the channel of the node that is next in line, or whose idle connections are needed: 'p'.

local min, max, floor, ceil = math.min, math.max, math.floor, math.ceil
local SCANS = 0
local origin, node, serial = ARGV[4], ARGV[5], tonumber(ARGV[7])
local limit, interval, burst = tonumber(ARGV[10]), tonumber(ARGV[11]), tonumber(ARGV[12])
local permits = load_permits(origin)
local before = permits.holders[node]
if ARGV[6] ~= fleet.epoch or not present()[node] or before and before.serial >= serial then return {} end

local function is_asking(holder)
  return now < holder.asked + PLACE_IN_LINE
end

local function idle(holder)
  if holder.recalled and now >= holder.recalled + RECALL_WAIT then return 0 end
  return max((holder.kept or 0) - holder.held, 0)
end

-- The node's standing as it reports it. It keeps its turn in the lanes where it was waiting.
local turns = {}
for _, place in ipairs(before and is_asking(before) and before.lanes or {}) do
  if place.unmet > 0 then turns[place.lane] = place.since end
end
local own = {held = 0, lanes = {}, kept = tonumber(ARGV[8]), shared = ARGV[9] == '1', serial = serial, asked = now}
for i = 13, #ARGV, 3 do
  local lane, held = tonumber(ARGV[i]), tonumber(ARGV[i + 1])
  own.lanes[#own.lanes + 1] = {lane = lane, held = held, unmet = tonumber(ARGV[i + 2]), since = turns[lane] or now}
  own.held = own.held + held
end
permits.holders[node] = own

-- The whole fleet's use of the origin.
local unused, kept_by_others, busy, caches, is_shared = limit, 0, 0, 0, false
local lanes, waiters = {}, {}
for other, holder in pairs(permits.holders) do
  if present()[other] then
    local is_busy = holder.held > 0
    for _, place in ipairs(holder.lanes or {}) do
      local waits = place.unmet > 0 and is_asking(holder)
      if waits or place.held > 0 then
        if not lanes[place.lane] then
          lanes[place.lane] = {held = 0, busy = 0, waiting = 0}
          if place.lane ~= SCANS then caches = caches + 1 end
        end
        local tally = lanes[place.lane]
        tally.held, tally.busy, is_busy = tally.held + place.held, tally.busy + 1, true
        if waits then tally.waiting = tally.waiting + 1 end
        if waits and other ~= node then waiters[#waiters + 1] = {node = other, place = place} end
      end
    end
    if is_busy then busy = busy + 1 end
    unused = holder.doubtful and age < fleet.longest and 0 or max(unused - holder.held, 0)
    if other ~= node then kept_by_others = kept_by_others + idle(holder) end
    is_shared = is_shared or holder.shared or caches > 1
  else
    permits.holders[other] = nil
  end
end

local function room(lane)
  local held, most = lanes[lane].held, unused
  if lane == SCANS then
    most = max(min(floor(limit / 4) - held, unused - floor(limit / 2)), held == 0 and 1 or 0)
  elseif is_shared then
    most = max(floor((3 * unused + 1 - held) / 4), 0)
    most = min(most, max(unused - floor(limit / 8), held == 0 and 1 or 0))
  end
  return min(most, unused)
end

local function usable(place)
  if place.unmet == 0 then return 0 end
  local tally, more = lanes[place.lane], room(place.lane)
  local share = ceil((tally.held + more) / (tally.waiting > 1 and tally.busy or 1))
  return max(min(place.unmet, more, share - place.held), 0)
end

-- What the other nodes wait for, in all and in each lane. With `turn`, one for each that came before it.
local function demand(turn)
  local total, by_lane = 0, {}
  for _, waiter in ipairs(waiters) do
    local place = waiter.place
    local count, so_far = usable(place), by_lane[place.lane] or 0
    if turn then count = min(count, place.since < turn and 1 or 0) end
    by_lane[place.lane] = min(so_far + count, room(place.lane))
    total = total + by_lane[place.lane] - so_far
  end
  return total, by_lane
end

local function grant(place)
  if usable(place) == 0 then return 0 end
  local tally, free = lanes[place.lane], unused - kept_by_others
  local ahead, ahead_by_lane = demand(place.since)
  local in_turn = min(free - ahead, room(place.lane) - (ahead_by_lane[place.lane] or 0))
  local share_of_lane = floor((tally.held + room(place.lane)) / tally.busy)
  local out_of_turn = min(min(own.kept, floor(limit / busy)) - own.held, share_of_lane - place.held, free)
  return min(usable(place), max(in_turn, out_of_turn, 0))
end

local allowed = interval > 0 and max(burst - ceil(max(permits.due - now, 0) / interval), 0) or math.huge
local reply = {0}
for i, place in ipairs(own.lanes) do
  local count = min(grant(place), allowed)
  if count > 0 then
    place.held, place.unmet, place.since = place.held + count, place.unmet - count, now
    own.held, allowed, unused = own.held + count, allowed - count, unused - count
    lanes[place.lane].held = lanes[place.lane].held + count
    permits.due = max(permits.due, now) + count * interval
  end
  reply[i + 1] = count
end

local function wake(other)
  redis.call('PUBLISH', channel .. '/' .. other, 'p')
end

local own_demand, others_demand, kept = 0, demand(), kept_by_others + idle(own)
for _, place in ipairs(own.lanes) do own_demand = own_demand + usable(place) end
reply[1] = max(min(min(others_demand, allowed) + kept - unused, idle(own)), 0)
if unused > kept and allowed > 0 then
  local first
  for _, waiter in ipairs(waiters) do
    if usable(waiter.place) > 0 and (not first or waiter.place.since < first.place.since) then first = waiter end
  end
  if first then wake(first.node) end
end
if min(own_demand, allowed) > 0 and min(own_demand + others_demand, allowed) + kept_by_others > unused then
  for other, keeper in pairs(permits.holders) do
    if other ~= node and idle(keeper) > 0 then
      keeper.recalled = keeper.recalled or now
      wake(other)
    end
  end
end
save('permits:' .. origin, permits)
return reply
