#!lua flags=allow-oom
-- Expires the leases of a worker whose subscription has ended, so that the next claim takes them over.
--
-- @include requests.lua
-- @include scheduler.lua
-- @key SWEPT_PREFIX  exists for a moment after this ran for a holder, so that one worker of the fleet does the work
-- @arg caller        the caller's instance
-- @arg holder        the instance that is gone, or empty for any that is
-- Returns how many leases were expired.

local SWEPT_MS = 500

if not is_present(caller) or is_present(holder) then return 0 end
if not redis.call('SET', SWEPT_PREFIX .. holder, 1, 'NX', 'PX', SWEPT_MS) then return 0 end

local num_expired = 0
for _, ticket in ipairs(redis.call('ZRANGEBYSCORE', LEASES, now, '+inf')) do
  local instance = holder_of(redis.pcall('HGET', STATE_PREFIX .. id_of(ticket), 'token'))
  if instance and (holder == '' or instance == holder) and not is_present(instance) then
    redis.call('ZADD', LEASES, 0, ticket)
    num_expired = num_expired + 1
  end
end
redis.pcall('HDEL', LOAD_REPORTS, holder)
if num_expired > 0 then wake_workers() end
return num_expired
