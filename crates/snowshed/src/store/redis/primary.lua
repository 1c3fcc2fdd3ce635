-- Is in every script. Refuses to run on a replica, which shares its primary's replication id but
-- may lag, and defines `replication_id` and `now` (microseconds).

local replication = redis.call('INFO', 'replication')
if not string.find(replication, 'role:master', 1, true) then
  return redis.error_reply('READONLY this server is a replica')
end
local _, id_at = string.find(replication, 'master_replid:', 1, true)
local replication_id = string.sub(replication, id_at + 1, id_at + 12)
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
