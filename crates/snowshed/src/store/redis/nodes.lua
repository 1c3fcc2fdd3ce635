-- Reply, for each present node: its id, its name, the revision that it understands, and whether the
--   round under way waits for its report.

local waiting, reply = awaited(), {}
for node, about in pairs(load('nodes') or {}) do
  if present()[node] then
    reply[#reply + 1] = {node, about.name, about.understands, string.find(waiting, node, 1, true) and 1 or 0}
  end
end
return reply
