#!lua flags=allow-oom
-- Deletes what Redis has of a batch's requests, but for those that are queued. Returns the ids that it freed.
--
-- A request that the batch saw finished is queued again if Redis has lost its latest writes since, or if another
-- process has sent it again. A worker would dead-letter it if its state went.
-- @key REQUESTS
-- @key LEDGER              a hash of entry IDs by request id
-- @key REQUEST_KEYS: list  each request's state and results
-- @arg ids: list
-- @include status.lua

local freed = {}
for index, id in ipairs(ids) do
  local state, results = REQUEST_KEYS[2 * index - 1], REQUEST_KEYS[2 * index]
  if status_of(id, state, results) ~= 'queued' then
    redis.call('UNLINK', state, results)
    redis.call('HDEL', LEDGER, id)
    table.insert(freed, id)
  end
end
return freed
