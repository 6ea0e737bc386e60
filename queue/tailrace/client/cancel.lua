#!lua flags=allow-oom
-- Cancelling is one way to relieve a full Redis, so it must work over maxmemory.
local STATE, CANCEL, CANCELS = KEYS[1], KEYS[2], KEYS[3]
local id, seconds, longest_stream = ARGV[1], ARGV[2], ARGV[3]

if redis.pcall('HGET', STATE, 'status') == 'finished' then return end
redis.call('SET', CANCEL, 1, 'EX', seconds)
redis.call('XADD', CANCELS, 'MAXLEN', '~', longest_stream, '*', 'id', id)
