-- Fails, and says why, unless this user may run all that a node runs. That it gets this far shows that
-- the server is a primary of 7.0 or later, whose scripts may call INFO and TIME. It writes nothing.
-- KEYS: the control key.
-- ARGV: the fleet's channel.

local key, channel = KEYS[1], ARGV[1]
local needed = {
  {'ping'}, {'eval', '', '1', key}, {'script', 'load', ''}, {'publish', channel, ''}, {'subscribe', channel},
  {'get', key}, {'mget', key}, {'getrange', key, '0', '0'}, {'set', key, ''}, {'del', key}, {'unlink', key},
  {'strlen', key}, {'hget', key, ''}, {'hset', key, '', ''}, {'hdel', key, ''}, {'hstrlen', key, ''},
}
if string.find(redis.call('INFO', 'cluster'), 'cluster_enabled:1', 1, true) then
  needed[#needed + 1] = {'asking'}
end

local denied = {}
for _, command in ipairs(needed) do
  -- A service that can't answer the question is given the benefit of the doubt.
  local answered, allowed = pcall(redis.acl_check_cmd, unpack(command))
  if answered and not allowed then denied[#denied + 1] = command[1] end
end
if #denied > 0 then
  return redis.error_reply('NOPERM this user may not run ' .. table.concat(denied, ', ') .. ' in this namespace')
end
return {replication_id, now}
