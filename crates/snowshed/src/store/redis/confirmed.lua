-- Reads how far the log is confirmed.
-- Reply: the epoch, the confirmed index, and whether no presence can be left from an earlier epoch.

return {fleet.epoch, fleet.confirmed, age >= fleet.longest and 1 or 0}
