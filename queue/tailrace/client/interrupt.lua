#!lua flags=allow-oom
-- Ends a client's own blocking read, so that it can read again with more streams.
-- @key READER
local KEEP_SECONDS = 10

redis.call('XADD', READER, 'MAXLEN', 1, '*', 'v', 1)
redis.call('EXPIRE', READER, KEEP_SECONDS)
