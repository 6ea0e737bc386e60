-- Placed before claim.lua. A request whose state, entry or progress has a version that the caller cannot read
-- waits in DEFERRED, out of the line's way, until a worker that can read it comes by.
local DEFERRED_AT_ONCE, MS_BETWEEN_LOOKS = 32, 200

local deferred_ids = {}

local function defer(ticket)
  redis.call('ZADD', DEFERRED, 0, ticket)
  table.insert(deferred_ids, id_of(ticket))
end

-- A delta is a msgpack map whose first key is `v`, and the rest of it is opaque. A damaged one counts as 0, and
-- is left to the engine to report.
local function version_of_delta(delta)
  local value = string.byte(string.match(string.sub(delta, 1, 6), '\161v(.)') or '\0')
  local is_small_integer, is_longer_integer = value < 0x80, value >= 0xcc and value <= 0xcf
  return is_small_integer and value or is_longer_integer and 0x80 or 0
end

-- A delta that names the rules by which its prompt was made has them as its last key.
local function input_rules_of_delta(delta)
  return string.byte(string.match(string.sub(delta, -13), '^\171input_rules(.)') or '\0')
end

local function has_newer_progress(id)
  for _, position in ipairs({ -1, 0 }) do
    local delta = redis.pcall('LINDEX', PROGRESS_PREFIX .. id, position)
    if type(delta) ~= 'string' then return false end
    if version_of_delta(delta) > policy.progress_version then return true end
    if input_rules_of_delta(delta) > policy.input_rules then return true end
  end
  return false
end

local function needs_newer_worker(state)
  return tonumber(state.entry_version or 1) > policy.wire_version or has_newer_progress(id_of(state.ticket))
end

-- Returns whether the ticket has left DEFERRED. One that has lost its state goes where `take` will bury it.
local function recall(ticket)
  local state, is_newer = read_state(ticket)
  if is_newer or state and state.status == 'waiting' and needs_newer_worker(state) then return false end
  redis.call('ZREM', DEFERRED, ticket)
  if not state then
    redis.call('ZADD', ENDING, 0, ticket)
  elseif state.status == 'waiting' then
    enter_line(state)
  elseif state.status == 'running' then
    redis.call('ZADD', LEASES, 'NX', now, ticket) -- Its lease had lapsed, unless its owner has renewed it since.
  end
  return true
end

-- Each worker walks DEFERRED with a cursor of its own, which its offer keeps, so older workers hide nothing from it.
local function recall_deferred(offer)
  if now < (offer.next_look_at or 0) then return end
  local cursor = offer.deferred_cursor or 0
  local tickets, recalled = redis.call('ZRANGE', DEFERRED, cursor, cursor + DEFERRED_AT_ONCE - 1), 0
  for _, ticket in ipairs(tickets) do
    if recall(ticket) then recalled = recalled + 1 end
  end
  offer.deferred_cursor = #tickets == DEFERRED_AT_ONCE and cursor + #tickets - recalled or 0
  offer.next_look_at = #tickets > 0 and recalled == 0 and now + MS_BETWEEN_LOOKS or 0
end
