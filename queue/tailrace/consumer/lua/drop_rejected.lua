#!lua flags=allow-oom
-- Removes an entry that claim.lua rejected. A duplicate is dropped, and any other entry is dead-lettered.
--
-- @include requests.lua
-- @arg member          the entry's member of REJECTED
-- @arg status          `duplicate`, or the status to notify
-- @arg reason
-- @arg excerpt
-- @arg payload
-- @arg blobs_in_entry  empty if the entry is gone

if redis.call('ZREM', REJECTED, member) == 0 then return end -- Another call has dropped the entry.
local entry = cjson.decode(member)
redis.pcall('XDEL', REQUESTS, entry.entry_id)
local blobs = entry.id and (entry.blobs or blobs_in_entry) or ''

-- Returns the entry's blobs, without those that an unfinished request with the same id needs.
local function own_blobs()
  local original_status, needed = unpack(redis.pcall('HMGET', STATE_PREFIX .. (entry.id or ''), 'status', 'blobs'))
  if not original_status or original_status == 'finished' then return blobs end
  return (string.gsub(blobs, '%d+', function(number)
    if not needed or string.find(' ' .. needed .. ' ', ' ' .. number .. ' ', 1, true) then return '' end
  end))
end

if status ~= 'duplicate' then
  dead_letter(entry.entry_id, entry.id or '', reason, excerpt, payload, own_blobs())
  trim_dead_payloads()
  if entry.notify then notify(entry.notify, entry.id or entry.entry_id, status) end
  return
end

-- A duplicate names the original's blobs, which the original needs until it ends, and for a retry if it failed.
local ticket, outcome = unpack(redis.pcall('HMGET', STATE_PREFIX .. entry.id, 'ticket', 'outcome'))
if outcome and outcome ~= 'failed' then delete_blobs(entry.id, blobs) end
if entry.notify and ticket and not outcome then
  redis.call('HSET', STATE_PREFIX .. entry.id, 'notify:' .. entry.notify, 1)
elseif entry.notify then
  notify(entry.notify, entry.id, outcome or entry.outcome or 'failed')
end
