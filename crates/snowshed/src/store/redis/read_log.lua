-- Reads the log.
-- ARGV[4..]: the epoch (8 bytes) and index to read after.

return read_log(ARGV[4], ARGV[5])
