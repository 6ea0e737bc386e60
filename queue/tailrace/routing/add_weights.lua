#!lua flags=allow-oom
-- Sets the weights of tenants that have none. Moving an alias does this, and must work over maxmemory.
-- @key WEIGHTS
-- @arg items: list  tenants, each followed by its weight

for at = 1, #items, 2 do
  if not redis.call('HGET', WEIGHTS, items[at]) then redis.call('HSET', WEIGHTS, items[at], items[at + 1]) end
end
