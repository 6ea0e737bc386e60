-- Whether a batch's request is `finished`, `queued` or `missing`. The including script declares the keys.
local function status_of(id, state, results)
  local status = redis.call('HGET', state, 'status')
  if status == 'finished' then return redis.call('EXISTS', results) == 1 and 'finished' or 'missing' end
  if status then return 'queued' end
  local entry_id = redis.call('HGET', LEDGER, id)
  return entry_id and redis.call('XRANGE', REQUESTS, entry_id, entry_id)[1] and 'queued' or 'missing'
end
