#!lua flags=allow-oom
-- Records that a worker is alive, unless the queue's live workers serve another model, and forgets dead ones.
-- @key WORKERS              hash: instance -> the moment the record lapses, a space, WorkerInfo as JSON
-- @arg instance
-- @arg info                 WorkerInfo as JSON
-- @arg lifetime_ms: number  0 checks the model and leaves no record
-- Returns the WorkerInfo of a live worker with another model, if there is one.

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local own = cjson.decode(info)
local records = redis.call('HGETALL', WORKERS)

for i = 1, #records, 2 do
  local lapses_at, other_info = string.match(records[i + 1], '^(%d+) (.*)$')
  if not lapses_at or tonumber(lapses_at) <= now then
    redis.call('HDEL', WORKERS, records[i])
  else
    local other = cjson.decode(other_info)
    if other.model ~= own.model or other.revision ~= own.revision then return other_info end
    if (other.digest or '') ~= '' and own.digest ~= '' and other.digest ~= own.digest then return other_info end
  end
end

if lifetime_ms == 0 then
  redis.call('HDEL', WORKERS, instance)
else
  redis.call('HSET', WORKERS, instance, string.format('%d %s', now + lifetime_ms, info))
  if redis.call('PTTL', WORKERS) < lifetime_ms then redis.call('PEXPIRE', WORKERS, lifetime_ms) end
end
