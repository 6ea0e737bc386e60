#!lua flags=allow-oom
-- Deletes those of a batch's entries that no worker has indexed. Only a worker can end the others.
-- @key REQUESTS
-- @key LEDGER        a hash of entry IDs by request id
-- @key STATES: list  each request's state
-- @arg ids: list

for index, id in ipairs(ids) do
  local entry_id = redis.call('HGET', LEDGER, id)
  if entry_id and redis.call('EXISTS', STATES[index]) == 0 then redis.call('XDEL', REQUESTS, entry_id) end
end
