#!lua flags=allow-oom
-- Takes, renews or ends a lease, and returns who then has it. A full Redis must not stop the batches that empty it.
-- @key LEASE
-- @arg holder
-- @arg milliseconds: number  0 ends the lease
-- @arg may_take: boolean     whether to take a lease that nobody has

local current = redis.call('GET', LEASE)
if current ~= holder and (current or not may_take) then return current end
if milliseconds == 0 then
  redis.call('UNLINK', LEASE)
  return false
end
redis.call('SET', LEASE, holder, 'PX', milliseconds)
return holder
