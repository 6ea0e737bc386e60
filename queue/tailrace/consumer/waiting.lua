-- How a request that has no owner enters and leaves the sorted sets.

-- A lapse after progress says less against a request than a lapse before any.
local FRUITLESS_LAPSE, FRUITFUL_LAPSE = 3, 1

-- Why a request must stop now, as an error code, or nil.
local function interruption(id, deadline)
  if redis.call('EXISTS', CANCEL_PREFIX .. id) == 1 then return 'cancelled' end
  if deadline and tonumber(deadline) <= now then return 'deadline_exceeded' end
end

local function is_suspect(state)
  return tonumber(state.suspicion or 0) >= policy.shared_attempts * FRUITLESS_LAPSE
end

-- Without the state, its place in LINES stays until `choose` comes to it.
local function leave_line(ticket, state)
  if redis.call('ZREM', WAITING, ticket) == 1 and state then
    local account = account_of(state)
    give_up_place(account, place_of(account, state))
  end
  redis.call('ZREM', SUSPECTS, ticket)
  redis.call('ZREM', DEFERRED, ticket)
  redis.call('ZREM', DEADLINES, ticket)
end

-- Put a request that has no owner where the next claim looks for it.
local function enter_line(state)
  if not state.verdict then
    local code = interruption(id_of(state.ticket), state.deadline)
    if code then write_state(state, 'verdict', code) end
  end
  if state.verdict then
    redis.call('ZADD', ENDING, 0, state.ticket)
    return
  end
  redis.call('ZADD', is_suspect(state) and SUSPECTS or WAITING, state.priority, state.ticket)
  if not is_suspect(state) then take_place(state) end
  if state.deadline then redis.call('ZADD', DEADLINES, state.deadline, state.ticket) end
end

local function release(state)
  redis.call('ZREM', LEASES, state.ticket)
  write_state(state, 'status', 'waiting', 'token', '')
  stop_charging(state)
  enter_line(state)
  wake_workers()
end

-- Release a request whose worker died with it, and count that against the request.
local function release_after_lapse(state)
  local lapses = tonumber(state.lapses or 0) + 1
  local weight = tonumber(state.commit) > 0 and FRUITFUL_LAPSE or FRUITLESS_LAPSE
  local suspicion = tonumber(state.suspicion or 0) + weight
  if is_suspect(state) and not state.verdict then
    write_state(state, 'lapses_alone', tonumber(state.lapses_alone or 0) + 1)
    if suspicion >= (policy.shared_attempts + policy.isolated_attempts) * FRUITLESS_LAPSE then
      write_state(state, 'verdict', 'failed', 'reason', string.format(
        'workers were lost %d times while running this request, %d of them with no other request running',
        lapses, state.lapses_alone))
    end
  end
  write_state(state, 'lapses', lapses, 'suspicion', suspicion)
  release(state)
end
