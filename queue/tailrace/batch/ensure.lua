-- Returns `finished`, `queued` or `missing` for each of a batch's requests, after adding those that Redis lacks
-- and whose fields are given.
--
-- Unlike the client's XADD, a repeat adds nothing. Workers drop a duplicate entry only while the first one's
-- state exists, and a batch deletes that state as soon as the row is on disk.
--
-- The script has no shebang line, so that over maxmemory it can still read, and fails only at its first XADD.
-- @key REQUESTS
-- @key LEDGER              a hash of entry IDs by request id, from submitting until freeing
-- @key REQUEST_KEYS: list  each request's state and results
-- @arg ledger_seconds
-- @arg entries: list       for each request: its id, a count, and that many field names and values
-- @include status.lua

local statuses, at = {}, 1
for key = 1, #REQUEST_KEYS, 2 do
  local id, count, state, results = entries[at], tonumber(entries[at + 1]), REQUEST_KEYS[key], REQUEST_KEYS[key + 1]
  local status = status_of(id, state, results)
  if status == 'missing' and count > 0 then
    redis.call('HSET', LEDGER, id, redis.call('XADD', REQUESTS, '*', unpack(entries, at + 2, at + 1 + count)))
    redis.call('UNLINK', state, results) -- An earlier attempt's state or results would pass for this one's.
    status = 'queued'
  end
  table.insert(statuses, status)
  at = at + 2 + count
end
redis.call('EXPIRE', LEDGER, ledger_seconds)
return statuses
