#!lua flags=allow-oom
-- Gives a queue its shards, unless it has some.
-- @key ROUTE
-- @key REQUESTS
-- @key WORKERS
-- @arg for_unused_queue   StoredShards as JSON
-- @arg for_used_queue     the same with `was_plain` set
-- @arg restores: boolean  the caller serves these shards already, and Redis has lost the list
-- Returns 0 if live workers serve the queue without shards.

if redis.call('HGET', ROUTE, 'shards') then return 1 end
if not restores and redis.call('EXISTS', WORKERS) == 1 then return 0 end
redis.call('HSET', ROUTE, 'shards', redis.call('EXISTS', REQUESTS) == 1 and for_used_queue or for_unused_queue)
return 1
