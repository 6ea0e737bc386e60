#!lua flags=allow-oom
-- Replaces an alias, unless it has changed since the caller read it. A rollback must work over maxmemory too.
-- @key ROUTE
-- @arg expected  StoredAlias as JSON, or empty for none
-- @arg wanted
-- Returns whether the alias was replaced.

if (redis.call('HGET', ROUTE, 'alias') or '') ~= expected then return 0 end
redis.call('HSET', ROUTE, 'alias', wanted)
return 1
