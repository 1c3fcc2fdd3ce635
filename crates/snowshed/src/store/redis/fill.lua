-- Starts `settle.lua`, whose keys and arguments it reads, with the usual case: the entry holds only
-- this lease, nobody waits, and the outcome can be stored as it is. It needn't ask which primary this
-- is, since the outcome has the lease's own header, and under any other primary nobody will read it.
-- It leaves the indexes of the other keys in `unusual`.

local entries, unusual = redis.call('MGET', unpack(KEYS)), {}
do
  local keys, argv, call, find = KEYS, ARGV, redis.call, string.find
  for i = 1, #keys do
    local entry = entries[i]
    if entry and #entry == BARE_LEASE and find(entry, argv[3 * i - 1], 1, true) == 1 then
      call('SET', keys[i], argv[3 * i + 1], 'PX', argv[3 * i])
    else
      unusual[#unusual + 1] = i
    end
  end
end
if #unusual == 0 then return 1 end
