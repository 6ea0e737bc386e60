#!lua
-- Decides which calls have room in a shard, and writes their requests into their tenant's and key's ledgers.
-- A ledger is a stream with an entry for each request that may still count. It is only an upper bound, which
-- is checked against the requests' own states, so no gateway has to live to see a request end.
-- A gateway's ACL has no command that deletes one entry or changes a hash, so a recount rewrites the ledger.
-- @key REQUESTS
-- @key LEDGERS: list        each ledger, and then the key that exists while its last recount is recent
-- @arg state_prefix
-- @arg max_length: number
-- @arg lifetime_seconds: number  of a ledger that gets no new entry
-- @arg calls: json          each has `ids`, and may have `tenant`, or `key` and `waiting`, with places in LEDGERS
-- Returns 'taken', 'queue_full' or 'too_many_waiting' for each call.

-- A request is in the shard within this time of its entry in a ledger, unless its gateway has died.
local SUBMISSION_MS = 10000
-- A recount takes some microseconds for each entry, so these pauses keep it to a small part of Redis's time.
local ENTRIES_PER_MS_OF_PAUSE, ALWAYS_RECOUNTED = 4, 64
local SLACK = 256

local function ms_of(entry_id) return tonumber(string.match(entry_id, '^%d+')) end

local length = redis.call('XLEN', REQUESTS)

-- A request without a state is on its way or unindexed, if it was reserved after this moment.
local stateless_since
local function may_be_unindexed(entry_id)
  if not stateless_since then
    local after = '0-0'
    for _, group in ipairs(redis.call('EXISTS', REQUESTS) == 1 and redis.call('XINFO', 'GROUPS', REQUESTS) or {}) do
      local info = {}
      for i = 1, #group, 2 do info[group[i]] = group[i + 1] end
      if info.name == 'workers' then after = info['last-delivered-id'] end
    end
    local oldest = redis.call('XRANGE', REQUESTS, '(' .. after, '+', 'COUNT', 1)[1]
    stateless_since = (oldest and ms_of(oldest[1]) or redis.call('TIME')[1] * 1000) - SUBMISSION_MS
  end
  return ms_of(entry_id) >= stateless_since
end

local function recount(ledger, counts_running)
  local entries, kept, skipped = redis.call('XRANGE', ledger, '-', '+'), {}, {}
  for i = #entries, 1, -1 do -- A release comes after its reservation.
    local kind, id = unpack(entries[i][2])
    if kind == 'reserved' and not skipped[id] then
      local status = redis.call('HGET', state_prefix .. id, 'status')
      if status == 'waiting' or (status == 'running' and counts_running)
        or (not status and may_be_unindexed(entries[i][1])) then
        kept[#kept + 1] = entries[i]
      end
    end
    skipped[id] = true
  end
  if #kept < #entries then
    redis.call('UNLINK', ledger)
    for i = #kept, 1, -1 do redis.call('XADD', ledger, kept[i][1], unpack(kept[i][2])) end
    redis.call('EXPIRE', ledger, lifetime_seconds)
  end
  return #kept
end

local recounted = {}
local function has_room(place, counts_running, fits)
  local ledger, pause = LEDGERS[place], LEDGERS[place + 1]
  local held = redis.call('XLEN', ledger)
  local is_due = not fits(held) or held > 2 * length + SLACK
  if is_due and not recounted[place] and redis.call('EXISTS', pause) == 0 then
    held, recounted[place] = recount(ledger, counts_running), true
    if held > ALWAYS_RECOUNTED then redis.call('SET', pause, 1, 'PX', math.floor(held / ENTRIES_PER_MS_OF_PAUSE)) end
  end
  return fits(held)
end

local function verdict_of(call)
  local count = #call.ids
  local function fits_key(held) return held + count <= call.waiting end
  -- Others' requests count half. So a lone tenant has the whole queue, one that floods leaves the others half
  -- as much, and the queue never holds more than twice its limit.
  local function fits_share(held) return held + count + math.floor(math.max(0, length - held) / 2) <= max_length end
  if call.key and not has_room(call.key, false, fits_key) then return 'too_many_waiting' end
  if call.tenant then return has_room(call.tenant, true, fits_share) and 'taken' or 'queue_full' end
  return length + count <= max_length and 'taken' or 'queue_full'
end

local function reserve(place, ids)
  for _, id in ipairs(ids) do redis.call('XADD', LEDGERS[place], '*', 'reserved', id) end
  redis.call('EXPIRE', LEDGERS[place], lifetime_seconds)
end

local verdicts = {}
for number, call in ipairs(calls) do
  verdicts[number] = verdict_of(call)
  if verdicts[number] == 'taken' then
    length = length + #call.ids
    if call.tenant then reserve(call.tenant, call.ids) end
    if call.key then reserve(call.key, call.ids) end
  end
end
return verdicts
