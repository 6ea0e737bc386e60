#!lua flags=allow-oom
-- Moves the requests that time or a producer has moved: lapsed leases, passed deadlines, cancels, and deferred
-- requests that the caller can read. A worker runs this when claim.lua finds any of them, and then claims again.
--
-- @include requests.lua
-- @include scheduler.lua
-- @key CANCELS                stream of the ids that producers have cancelled
-- @arg trusted_until: number  a lease that lapsed after this moment is left alone; see `LapseHorizon`
-- @arg caught_up: boolean     whether every entry has been indexed
-- @arg recalls: boolean       whether to look at DEFERRED

-- These bound one call's work, since Redis serves nobody else meanwhile.
local MAX_TICKETS, MAX_RECALLED = 256, 32
local MS_BETWEEN_RECALLS = 200
local CANCEL_SECONDS = 24 * 3600 -- the TTL that producers give a cancel's key

local more = false -- whether a bound left work for the next call

-- Returns whether the ticket has left DEFERRED. A ticket without a state goes to TERMINATING, where `pop` rejects it.
local function recall(ticket)
  local state, is_newer = read_state(ticket)
  if is_newer or state and state.status == 'waiting' and needs_newer_worker(state) then return false end
  redis.call('ZREM', DEFERRED, ticket)
  if not state then
    redis.call('ZADD', TERMINATING, 0, ticket)
  elseif state.status == 'waiting' then
    enqueue(state)
  elseif state.status == 'running' then
    redis.call('ZADD', LEASES, 'NX', now, ticket) -- The lease had lapsed, unless its holder has renewed it since.
  end
  return true
end

-- Each worker keeps its own cursor into DEFERRED in its load report, so that older workers hide nothing from it.
local function recall_deferred()
  local report = own_report() or { name = policy.instance, running = 0 }
  local cursor = report.deferred_cursor or 0
  local tickets, recalled = redis.call('ZRANGE', DEFERRED, cursor, cursor + MAX_RECALLED - 1), 0
  for _, ticket in ipairs(tickets) do
    if recall(ticket) then recalled = recalled + 1 end
  end
  report.deferred_cursor = #tickets == MAX_RECALLED and cursor + #tickets - recalled or 0
  report.next_look_at = #tickets > 0 and recalled == 0 and now + MS_BETWEEN_RECALLS or 0
  report.lapses_at = now + REPORT_MS
  save_report(report)
end

local function sweep_overdue(key, moment, handle)
  local tickets = redis.call('ZRANGEBYSCORE', key, '-inf', moment, 'LIMIT', 0, MAX_TICKETS)
  more = more or #tickets == MAX_TICKETS
  for _, ticket in ipairs(tickets) do
    local state = pop(key, ticket)
    if state then handle(state) end
  end
end

local function release_lapsed(state)
  local holder = holder_of(state.token)
  release_after_loss(state, holder and is_present(holder))
end

-- `enqueue` sees the cancel or the deadline, and moves the request to TERMINATING.
local function abort_waiting(state)
  dequeue(state.ticket, state)
  enqueue(state)
end

-- If no worker is up for long enough, a cancel's key expires while its request waits, but its entry in CANCELS
-- stays. While the index is behind, an id without a ticket may be such a request.
local function cancel_key_expired_early(cancel_entry_id, ticket)
  local cancelled_at = tonumber(string.match(cancel_entry_id, '%d+'))
  if now - cancelled_at < CANCEL_SECONDS * 1000 then return false end
  if ticket then return arrival_of(ticket) <= cancelled_at end
  return not caught_up
end

-- A running request is left to its lease's holder, whose next commit sees the cancel's key.
local function sweep_cancels()
  local entries = redis.pcall('XRANGE', CANCELS, '-', '+', 'COUNT', MAX_TICKETS)
  if failed(entries) or #entries == 0 then return end
  for _, entry in ipairs(entries) do
    local id = valid_name(to_map(entry[2]).id) or ''
    local ticket = redis.pcall('HGET', STATE_PREFIX .. id, 'ticket')
    local state, is_newer
    if type(ticket) == 'string' then state, is_newer = read_state(ticket) end
    if is_newer and redis.call('HGET', STATE_PREFIX .. id, 'status') ~= 'finished' then
      redis.call('EXPIRE', CANCEL_PREFIX .. id, digits(policy.until_ended_seconds))
    elseif not (state and state.outcome) and cancel_key_expired_early(entry[1], state and ticket) then
      redis.call('SET', CANCEL_PREFIX .. id, 1, 'EX', CANCEL_SECONDS)
    end
    if state and state.status == 'waiting' then abort_waiting(state) end
    redis.call('XDEL', CANCELS, entry[1])
  end
  if #entries == MAX_TICKETS then more = true else redis.call('DEL', CANCELS) end
end

if recalls then recall_deferred() end
sweep_overdue(LEASES, math.min(now, trusted_until), release_lapsed)
sweep_overdue(DEADLINES, now, abort_waiting)
sweep_cancels()
save_accounts()
return { map = { more = more, deferred_ids = deferred_ids } }
