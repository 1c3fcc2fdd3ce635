-- Says which primary this is, so that entries read with a plain GET or MGET can be checked.
-- Reply: the start of the replication id, and the time in milliseconds.

return {replication_id, math.floor(now / 1000)}
