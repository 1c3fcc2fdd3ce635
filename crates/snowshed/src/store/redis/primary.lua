-- Is in every script. Refuses to run on a replica, which shares its primary's replication id but
-- may lag, and defines `replication_id` and `now` (microseconds).

local replication, clock = redis.pcall('INFO', 'replication'), redis.pcall('TIME')
if type(replication) ~= 'string' then
  return redis.error_reply('NOPERM this user or service does not let scripts run info')
end
if clock.err then
  return redis.error_reply('NOPERM this user or service does not let scripts run time')
end
if not string.find(replication, 'role:master', 1, true) then
  return redis.error_reply('READONLY this server is a replica, and snowshed needs the primary')
end
local _, id_at = string.find(replication, 'master_replid:', 1, true)
if not id_at then
  return redis.error_reply('NOPERM this service hides master_replid from info')
end
local replication_id = string.sub(replication, id_at + 1, id_at + 12)
local now = clock[1] * 1000000 + clock[2]
