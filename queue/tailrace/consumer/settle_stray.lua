#!lua flags=allow-oom
-- Removes an entry that will not run: a duplicate, a conflict, or one with no usable id or state.
--
-- KEYS: those of shared.lua.
local member = ARGV[2] -- as claim.lua returned it
local status = ARGV[3] -- `duplicate`, or the status to notify
local reason, excerpt, payload = ARGV[4], ARGV[5], ARGV[6] -- for the dead stream
local blobs_in_entry = ARGV[7] -- the numbers of its blobs, separated by spaces; empty if the entry is gone
-- Returns 0 if it had been settled already.

if redis.call('ZREM', STRAYS, member) == 0 then return 0 end
local stray = cjson.decode(member)
redis.pcall('XDEL', REQUESTS, stray.entry_id)
local blobs = stray.id and (stray.blobs or blobs_in_entry) or ''

-- Leaves out the blobs that an unfinished request with the same id needs.
local function own_blobs()
  local first_status, needed = unpack(redis.pcall('HMGET', STATE_PREFIX .. (stray.id or ''), 'status', 'blobs'))
  if not first_status or first_status == 'finished' then return blobs end
  return (string.gsub(blobs, '%d+', function(number)
    if not needed or string.find(' ' .. needed .. ' ', ' ' .. number .. ' ', 1, true) then return '' end
  end))
end

if status ~= 'duplicate' then
  bury(stray.entry_id, stray.id or '', reason, excerpt, payload, own_blobs())
  trim_dead_payloads()
  if stray.notify then notify(stray.notify, stray.id or stray.entry_id, status) end
  return 1
end

-- Both entries name the same blobs. The first needs them until it ends, and for a retry if it is dead.
local first = redis.pcall('HMGET', STATE_PREFIX .. stray.id, 'ticket', 'outcome')
if first[2] and first[2] ~= 'failed' then delete_blobs(stray.id, blobs) end
if stray.notify then
  if first[1] and not first[2] then
    redis.call('HSET', STATE_PREFIX .. stray.id, 'notify:' .. stray.notify, 1)
  else
    notify(stray.notify, stray.id, first[2] or stray.outcome or 'failed')
  end
end
return 1
