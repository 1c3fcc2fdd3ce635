-- Ends a node's presence.
-- ARGV[4]: the node.
-- Push: 'l' and the node.

fleet.present[ARGV[4]] = nil
save('fleet', fleet)
return redis.call('PUBLISH', channel, 'l' .. ARGV[4])
