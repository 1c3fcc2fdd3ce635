-- Ends a node's presence.
-- ARGV[4]: the node.

present()[ARGV[4]] = nil
save('present', present())
advance(still_present(awaited()))
save('fleet', fleet)
return 1
