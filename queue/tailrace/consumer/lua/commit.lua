#!lua flags=allow-oom
-- Stores the new output of requests that a worker holds, and renews or ends their leases.
--
-- A result entry and its progress are stored in one step, so whoever takes a request over continues from exactly
-- what readers may have seen. Every write is fenced by the token that claim.lua granted; see `apply`.
--
-- @include requests.lua
-- @include scheduler.lua
-- @key USAGE             stream: one entry for each finished request, if `policy.accounting` is set
-- @arg batch: msgpack    a CommitBatch of claims.py, whose columns describe the i-th commit at [i]
-- @arg values: list      the binary values that `batch` refers to by position, since cmsgpack reads no binary type
--
-- Returns a map from a commit's position to `lost`, `cancelled` or `deadline_exceeded` if its request must stop,
-- or to `unaccounted` if its usage entry could not be written.

local NO_LENGTH_LIMIT = '9223372036854775807'

local num_finished = 0
local renewals, lapses_at = {}, digits(now + policy.lease_ms) -- `renewals` is the arguments of one ZADD.

-- A cancel is rare, so one call asks about the whole batch.
local ids, cancel_keys = {}, {}
for i, ticket in ipairs(batch.ticket) do
  ids[i] = id_of(ticket)
  cancel_keys[i] = CANCEL_PREFIX .. ids[i]
end
local has_cancel = redis.call('EXISTS', unpack(cancel_keys)) > 0

-- Returns the key that could not be written, if any.
local function append_output(id, i)
  local progress, results = PROGRESS_PREFIX .. id, RESULTS_PREFIX .. id
  if batch.progress[i] and failed(redis.pcall('RPUSH', progress, values[batch.progress[i]])) then return progress end
  if batch.first[i] and failed(redis.pcall('XADD', results, '*', unpack(values, batch.first[i], batch.last[i]))) then
    return results
  end
end

local function record_usage(id, outcome, summary)
  local max_length = policy.usage_length == cjson.null and NO_LENGTH_LIMIT or digits(policy.usage_length)
  return redis.pcall(
    'XADD', USAGE, 'MAXLEN', '~', max_length, '*', 'v', STORED_VERSION, 'id', id, 'tenant', summary.tenant,
    'model', summary.model, 'revision', summary.revision, 'adapter', summary.adapter,
    'prompt_tokens', digits(summary.prompt_tokens), 'completion_tokens', digits(summary.completion_tokens),
    'cached_tokens', digits(summary.cached_tokens), 'outcome', outcome)
end

-- Ends a request: its state and results get their TTL, and its other keys are deleted or dead-lettered.
local function finish(state, summary, write_error)
  local id, entry_id = id_of(state.ticket), entry_id_of(state.ticket)
  local outcome, reason = write_error and 'failed' or summary.outcome, write_error or summary.reason
  if outcome == 'finished' and (state.account or '') ~= '' then
    record_length(state, summary.prompt_tokens, summary.completion_tokens)
    leave_home_after_miss(state, summary.prompt_tokens, summary.cached_tokens)
  end
  if not state.verdict then num_finished = num_finished + 1 end
  stop_charging(state)
  write_state(state, 'status', 'finished', 'outcome', outcome, 'digest', state.digest or summary.digest)
  if reason then write_state(state, 'reason', reason) end
  local expiry = digits(now + (state.result_ttl or policy.result_ttl_seconds) * 1000)
  redis.call('PEXPIREAT', STATE_PREFIX .. id, expiry)
  if not write_error then redis.call('PEXPIREAT', RESULTS_PREFIX .. id, expiry) end
  redis.call('ZREM', LEASES, state.ticket)
  redis.pcall('XDEL', REQUESTS, entry_id)
  redis.call('UNLINK', PROGRESS_PREFIX .. id, CANCEL_PREFIX .. id)
  local blobs = state.blobs or summary.blobs -- The worker may never have read the entry, and an old state has none.
  if outcome == 'failed' then
    dead_letter(entry_id, id, reason, summary.excerpt or '', values[summary.payload] or '', blobs)
  else
    delete_blobs(id, blobs)
  end
  for field in pairs(state) do
    if string.sub(field, 1, 7) == 'notify:' then notify(string.sub(field, 8), id, outcome) end
  end
  if policy.accounting and failed(record_usage(id, outcome, summary)) then return 'unaccounted' end
end

local function acquit(state)
  write_state(state, 'suspicion', 0, 'lapses_alone', 0)
  for field in pairs(state) do
    if string.sub(field, 1, 5) == 'loss:' then redis.call('HDEL', STATE_PREFIX .. id_of(state.ticket), field) end
  end
end

-- A worker that comes back for a lease which it has lost did not crash, so that loss no longer counts.
local function pardon(ticket, token)
  local state, field = read_state(ticket), 'loss:' .. token
  if not (state and state[field]) then return end
  redis.call('HDEL', STATE_PREFIX .. id_of(ticket), field)
  if state.uncounted == token then return end
  write_state(state, 'suspicion', math.max(state.suspicion - state[field], 0))
  if not is_quarantined(state) and redis.call('ZREM', QUARANTINE, ticket) == 1 then
    enqueue(state)
    wake_workers()
  end
end

-- Stores a commit and carries out its action. `charged` is what `account` has paid for the request so far.
local function store(id, i, state_key, account, charged)
  local action, unwritable = batch.action[i], append_output(id, i)
  local write_error = unwritable and 'the key ' .. unwritable .. ' cannot be written'
  if write_error and action ~= 'finish' then
    local state = read_state(batch.ticket[i])
    write_state(state, 'verdict', 'failed', 'reason', write_error)
    release(state)
    return 'lost'
  end
  if action == 'append' or action == 'finish' or batch.progress[i] then
    if batch.tokens[i] and account and account ~= '' then
      charge(account_named(account), batch.tokens[i] - charged)
      redis.call('HSET', state_key, 'commit', batch.number[i], 'tokens', batch.tokens[i])
    else
      redis.call('HSET', state_key, 'commit', batch.number[i])
    end
  end
  if action == 'append' then return end

  local state = read_state(batch.ticket[i])
  if action == 'finish' then return finish(state, batch.summary[i], write_error) end
  if action == 'abandon' then return release_after_loss(state) end
  if action == 'acquit' then acquit(state) end
  if batch.width[i] then write_state(state, 'width', batch.width[i]) end
  release(state)
end

local function apply(i)
  local id, action, number = ids[i], batch.action[i], batch.number[i]
  local state_key = STATE_PREFIX .. id
  local token, last_number, deadline, account, charged, version =
    unpack(redis.pcall('HMGET', state_key, 'token', 'commit', 'deadline', 'account', 'tokens', 'v'))
  -- Fencing: a worker that was paused or cut off, and whose lease has been released since, writes nothing.
  if token ~= batch.token[i] then
    if action ~= 'abandon' and not batch.suspect[i] then pardon(batch.ticket[i], batch.token[i]) end
    return 'lost'
  end
  if is_newer_version(version) then return 'lost' end
  -- The network may deliver a call after its retry and later calls. Nobody waits for its reply.
  if tonumber(number) < tonumber(last_number) then return end

  -- With equal numbers there is nothing new, or this call retries one whose reply was lost.
  if last_number ~= number then
    if action == 'keep' or last_number + 1 ~= tonumber(number) then
      -- Earlier commits are missing, as on a promoted replica. The next claim continues from what is stored.
      release(read_state(batch.ticket[i]))
      return 'lost'
    end
    local code = store(id, i, state_key, account, charged)
    if code then return code end
  end

  if action == 'append' or action == 'keep' then
    if batch.renews[i] then
      renewals[#renewals + 1], renewals[#renewals + 2] = lapses_at, batch.ticket[i]
    end
    if has_cancel or deadline then return abort_code(id, deadline) end
  end
end

-- If one of these keys has the wrong type, the script fails here, before it writes.
redis.call('ZCARD', LEASES)
redis.call('ZCARD', TENANT_QUEUES)

local codes = {}
for i = 1, #batch.ticket do
  codes[i] = apply(i)
end
if #renewals > 0 then redis.call('ZADD', LEASES, unpack(renewals)) end
save_accounts()
trim_dead_payloads()

-- The load report is brought up to date here, because with nothing waiting the next claim may be a while away.
local report = num_finished > 0 and own_report()
if report then
  report.running, report.has_room = math.max(report.running - num_finished, 0), true
  save_report(report)
end
return { map = codes }
