#!lua flags=allow-oom
-- Brings the index up to date, then leases the requests that are next, as far as the caller has room for them
-- or would give up less urgent work.
--
-- KEYS: those of shared.lua, then
local LAST_CLAIM = KEYS[27] -- list: the caller's latest token and tickets, in case the reply is lost
local token = ARGV[2] -- random, and the same only when a call is repeated
local worker = ARGV[3]
-- ARGV[4] is name@revision. A folder's revision ends in +digest, which a request's state may lack.
local digest = string.match(ARGV[4], '%+%x+$') or ''
local model = string.sub(ARGV[4], 1, -#digest - 1)
local free_slots = tonumber(ARGV[5])
local free_tokens = tonumber(ARGV[6])
local free_endings = tonumber(ARGV[7])
local takes_suspect = ARGV[8] == '1'
local waits_for_index = ARGV[9] == '1' -- start nothing while a more urgent entry may be unread
local running = tonumber(ARGV[10])
local up_to = tonumber(ARGV[11])
local FIRST_DISPLACEABLE = 12 -- then the priorities of work that the caller would give up, least urgent first
-- Returns {caught up, more to do at once, {waiting, suspects, endings, most urgent waiting priority}, ms until
-- something is due, request cursor, wake cursor, strays, claims, the ids that it deferred, the time}. See `grant`
-- for a claim.

local SWEEP, STRAYS_AT_ONCE = 256, 32
local INLINE_ENTRY_BYTES, CLAIM_BYTES = 16 * 1024, 32 * 1024 * 1024
local PLACES_PER_CALL = 2048
local CANCEL_SECONDS = 24 * 3600 -- how long producers keep a cancel's key
local LOOK_AGAIN_MS = 5 -- after leaving a request to another worker, which may not take it

local more, left_to_others, claims, claimed_tickets, claimed_bytes = false, false, {}, {}, 0
local offer = own_offer() or { name = policy.instance }
offer.running, offer.lapses_at = running, now + OFFER_MS

local function due(key)
  local members = redis.call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', 0, SWEEP)
  more = more or #members == SWEEP
  return members
end

-- Takes a ticket out of one of the sorted sets. Without its state, a request can only be buried.
local function take(key, ticket)
  redis.call('ZREM', key, ticket)
  local state, is_newer = read_state(ticket)
  if is_newer then
    leave_line(ticket)
    defer(ticket)
  elseif not state then
    leave_line(ticket)
    redis.call('UNLINK', PROGRESS_PREFIX .. id_of(ticket))
    redis.call('EXPIRE', RESULTS_PREFIX .. id_of(ticket), digits(policy.result_ttl_seconds), 'NX')
    add_stray({ entry_id = entry_id_of(ticket), id = id_of(ticket), reason = 'its state key was removed' })
  end
  return state
end

local function sweep_leases_and_deadlines()
  for _, ticket in ipairs(due(LEASES)) do
    local state = take(LEASES, ticket)
    if state then release_after_lapse(state) end
  end
  for _, ticket in ipairs(due(DEADLINES)) do
    local state = take(DEADLINES, ticket)
    if state then
      leave_line(ticket, state)
      enter_line(state)
    end
  end
end

-- A cancel's key expires while its request waits if no worker is up for so long, but its entry stays. While the
-- index is behind, an id without a ticket may be such a request.
local function has_outlived_its_key(cancel_entry_id, ticket, caught_up)
  local cancelled_at = tonumber(string.match(cancel_entry_id, '%d+'))
  if now - cancelled_at < CANCEL_SECONDS * 1000 then return false end
  if ticket then return arrival_of(ticket) <= cancelled_at end
  return not caught_up
end

-- A running request is left to its owner, whose next commit sees the cancel key.
local function sweep_cancels(caught_up)
  local entries = redis.pcall('XRANGE', CANCELS, '-', '+', 'COUNT', SWEEP)
  if failed(entries) or #entries == 0 then return end
  for _, entry in ipairs(entries) do
    local id = valid_name(to_map(entry[2]).id) or ''
    local ticket = redis.pcall('HGET', STATE_PREFIX .. id, 'ticket')
    local state, is_newer
    if type(ticket) == 'string' then state, is_newer = read_state(ticket) end
    if is_newer and redis.call('HGET', STATE_PREFIX .. id, 'status') ~= 'finished' then
      redis.call('EXPIRE', CANCEL_PREFIX .. id, digits(policy.until_ended_seconds))
    elseif not (state and state.outcome) and has_outlived_its_key(entry[1], state and ticket, caught_up) then
      redis.call('SET', CANCEL_PREFIX .. id, 1, 'EX', CANCEL_SECONDS)
    end
    if state and state.status == 'waiting' then
      leave_line(ticket, state)
      enter_line(state)
    end
    redis.call('XDEL', CANCELS, entry[1])
  end
  if #entries == SWEEP then more = true else redis.call('DEL', CANCELS) end
end

local function progress_length(id)
  local length = redis.pcall('LLEN', PROGRESS_PREFIX .. id)
  return not failed(length) and length or nil
end

-- Last checks before a request reaches a model.
local function judge(state)
  local id = id_of(state.ticket)
  local code, length = interruption(id, state.deadline), progress_length(id)
  if code then
    write_state(state, 'verdict', code)
  elseif not length then
    write_state(state, 'verdict', 'failed', 'reason', 'the key ' .. PROGRESS_PREFIX .. id .. ' is not a list')
  elseif length > 0 and (state.model ~= model or (state.model_digest or digest) ~= digest) then
    write_state(state, 'verdict', 'model_changed', 'reason',
      'the request was begun by ' .. tostring(state.model) .. (state.model_digest or '') ..
      ', and the queue now serves ' .. ARGV[4])
  end
end

local function grant(state)
  local ticket, id, entry_id = state.ticket, id_of(state.ticket), entry_id_of(state.ticket)
  redis.call('ZADD', LEASES, now + policy.lease_ms, ticket)
  write_state(state, 'status', 'running', 'worker', worker, 'token', token, 'commit', 0)
  if not state.verdict then
    write_state(state, 'attempts', tonumber(state.lapses or 0) + 1, 'model', model)
    if digest ~= '' then write_state(state, 'model_digest', digest) end
  end
  local entry = tonumber(state.size) <= INLINE_ENTRY_BYTES and redis.call('XRANGE', REQUESTS, entry_id, entry_id)[1]
  claimed_bytes = claimed_bytes + state.size
  table.insert(claimed_tickets, ticket)
  table.insert(claims, {
    ticket, entry_id, tonumber(state.size), tonumber(state.attempts), state.json and 1 or 0,
    is_suspect(state) and 1 or 0, state.model == model and progress_length(id) or 0,
    state.verdict or '', state.reason or '', entry and entry[2] or {},
    tonumber(state.priority), state.tenant or '',
  })
end

local function repeat_lost_claim()
  if redis.call('LINDEX', LAST_CLAIM, 0) ~= token then return end
  for _, ticket in ipairs(redis.call('LRANGE', LAST_CLAIM, 1, -1)) do
    local state = read_state(ticket)
    if state and state.token == token and state.commit == '0' then grant(state) end
  end
end

-- Takes a ticket out of WAITING or SUSPECTS, and grants it if it may still run. Returns its state if so.
local function start(key, ticket)
  local state = take(key, ticket)
  if not state then return nil end
  if not interruption(id_of(ticket), state.deadline) and needs_newer_worker(state) then return defer(ticket) end
  redis.call('ZREM', DEADLINES, ticket)
  judge(state)
  if state.verdict then return enter_line(state) end
  start_charging(state)
  if state.affinity then settle_home(offer, state) end
  grant(state)
  offer.running = offer.running + 1
  return state
end

local function claim_suspect()
  for _, ticket in ipairs(redis.call('ZRANGE', SUSPECTS, 0, SWEEP - 1)) do
    if start(SUSPECTS, ticket) then
      free_slots = 0
      return true
    end
  end
end

local function has_room()
  return free_slots > 0 and free_tokens > 0
end

-- Order lives here and in choose.lua: priority, then fair share, then affinity, then arrival.
local function claim_waiting()
  local next_displaceable = FIRST_DISPLACEABLE
  for _ = 1, SWEEP do
    local ticket, priority = unpack(redis.call('ZRANGE', WAITING, 0, 0, 'WITHSCORES'))
    if not ticket or tonumber(priority) > up_to then return end
    local is_urgent = tonumber(priority) < tonumber(ARGV[next_displaceable] or priority)
    if not has_room() then
      left_to_others = is_urgent and another_has_room()
      if left_to_others or not is_urgent then return end
    end
    if claimed_bytes >= CLAIM_BYTES or places_seen >= PLACES_PER_CALL then break end

    local oldest = read_state(ticket)
    if oldest then
      take_place(oldest) -- it has one already, unless someone removed the fair share's keys
      ticket = choose(offer, string.format('%d', priority), is_urgent)
      left_to_others = not ticket
      if left_to_others then return end
    end
    -- A place may have outlived its ticket.
    local state = redis.call('ZREM', WAITING, ticket) == 1 and start(WAITING, ticket)
    if state then
      if not has_room() then next_displaceable = next_displaceable + 1 end
      free_slots, free_tokens = free_slots - 1, free_tokens - state.size / BYTES_PER_TOKEN
    end
  end
  more = true
end

local function claim_endings()
  if free_endings <= 0 then return end
  for _, ticket in ipairs(redis.call('ZRANGE', ENDING, 0, math.min(free_endings, SWEEP) - 1)) do
    if claimed_bytes >= CLAIM_BYTES then
      more = true
      return
    end
    local state = take(ENDING, ticket)
    if state then grant(state) end
  end
end

local function offer_strays()
  local strays = redis.call('ZRANGEBYSCORE', STRAYS, '-inf', now, 'LIMIT', 0, STRAYS_AT_ONCE)
  for _, stray in ipairs(strays) do
    redis.call('ZADD', STRAYS, now + policy.lease_ms, stray)
  end
  more = more or #strays == STRAYS_AT_ONCE
  return strays
end

local function milliseconds_until_due()
  local soonest = left_to_others and LOOK_AGAIN_MS or policy.lease_ms
  for _, key in ipairs({ LEASES, DEADLINES }) do
    local first = redis.call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
    if first then soonest = math.min(soonest, first - now) end
  end
  return math.max(soonest, 0)
end

local function count_waiting()
  return {
    left_to_others and 0 or redis.call('ZCARD', WAITING), redis.call('ZCARD', SUSPECTS), redis.call('ZCARD', ENDING),
    tonumber(redis.call('ZRANGE', WAITING, 0, 0, 'WITHSCORES')[2] or 0),
  }
end

-- If one of the queue's own keys has the wrong type, these reads fail before anything is written.
count_waiting()
milliseconds_until_due()
redis.call('ZCARD', STRAYS)
redis.call('ZCARD', LINES)
redis.call('ZCARD', DEFERRED)

repeat_lost_claim()
local repeated = #claims > 0
local caught_up, request_cursor = index_slice()
if has_room() then recall_deferred(offer) end
sweep_leases_and_deadlines()
sweep_cancels(caught_up)
if not repeated then
  if (caught_up or not waits_for_index) and not (takes_suspect and claim_suspect()) then claim_waiting() end
  claim_endings()
  if #claims > 0 then
    redis.call('DEL', LAST_CLAIM)
    redis.call('RPUSH', LAST_CLAIM, token, unpack(claimed_tickets))
    redis.call('PEXPIRE', LAST_CLAIM, policy.lease_ms)
  end
end
offer.has_room = has_room()
save_offer(offer)
save_accounts()

local strays = offer_strays()
local last_wake = redis.pcall('XREVRANGE', WAKE, '+', '-', 'COUNT', 1)[1]
return {
  caught_up and 1 or 0, (more or repeated or not caught_up) and 1 or 0, count_waiting(),
  milliseconds_until_due(), request_cursor, last_wake and last_wake[1] or '0-0', strays, claims, deferred_ids,
  now,
}
