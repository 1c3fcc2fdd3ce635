-- Says which primary this is, so that entries read and written with plain commands can be checked.
-- KEYS: any key of this server. It is not read.
-- Reply: the start of the replication id, and the time in milliseconds.

return {replication_id, math.floor(now / 1000)}
