#!lua flags=allow-oom
-- Writes the new output of all the requests that a worker holds, each behind its lease token.
--
-- KEYS: those of shared.lua.
local renews = ARGV[2] == '1'
-- Then, for each request:
--   ticket, token
--   number       counts this claim's commits from 1; for `keep`, that of the latest
--   action       keep, append, hand_back, acquit, abandon or finish
-- and unless the action is `keep`:
--   progress     a delta to append, or empty
--   tokens       of its prompt and all its output so far, or 0 if unknown
--   count, ...   the field names and values of a result entry, or 0
-- and for `finish`:
--   outcome      `finished` or an error code
--   digest       of the entry, to tell a later duplicate from a conflict; empty if unknown
--   blobs        the numbers of its blobs, separated by spaces
--   reason       the error's message, or empty
--   excerpt, payload     for the dead stream, if the outcome is `failed`
--   prompt tokens, completion tokens, cached tokens, tenant, model, revision, adapter     for the usage stream
local FIRST_REQUEST, FINISH_ARGUMENTS = 3, 13
-- Returns position (from 0) and `lost`, `cancelled` or `deadline_exceeded` for each request that must stop, and
-- `unaccounted` for each whose usage entry could not be written.

local NO_LENGTH_LIMIT = '9223372036854775807'

local finished = 0

-- `at` is where the request's arguments begin. Returns the key that could not be written, if any.
local function append(id, at)
  local progress, count = ARGV[at + 4], ARGV[at + 6]
  if progress ~= '' and failed(redis.pcall('RPUSH', PROGRESS_PREFIX .. id, progress)) then
    return PROGRESS_PREFIX .. id
  end
  if count ~= '0' and failed(redis.pcall('XADD', RESULTS_PREFIX .. id, '*', unpack(ARGV, at + 7, at + 6 + count))) then
    return RESULTS_PREFIX .. id
  end
end

-- Returns false if the entry could not be written.
local function record_usage(id, outcome, prompt, completion, cached, tenant, model, revision, adapter)
  if not policy.accounting then return true end
  local longest = policy.usage_length == cjson.null and NO_LENGTH_LIMIT or digits(policy.usage_length)
  return not failed(redis.pcall(
    'XADD', USAGE, 'MAXLEN', '~', longest, '*', 'v', STORED_VERSION, 'id', id,
    'tenant', tenant, 'model', model, 'revision', revision, 'adapter', adapter, 'prompt_tokens', prompt,
    'completion_tokens', completion, 'cached_tokens', cached, 'outcome', outcome))
end

local function learn_from(state, prompt, completion, cached)
  if (state.account or '') == '' then return end
  learn_length(state.account, tonumber(prompt), tonumber(completion))
  leave_home_after_miss(state, tonumber(prompt), tonumber(cached))
end

local function finish(state, unwritable, outcome, digest, blobs, reason, excerpt, payload, ...)
  local id, entry_id = id_of(state.ticket), entry_id_of(state.ticket)
  local ttl = state.result_ttl or policy.result_ttl_seconds
  if unwritable then outcome, reason = 'failed', 'the key ' .. unwritable .. ' cannot be written' end

  if outcome == 'finished' then learn_from(state, ...) end
  if not state.verdict then finished = finished + 1 end
  stop_charging(state)
  write_state(state, 'status', 'finished', 'outcome', outcome, 'digest', state.digest or digest)
  if reason ~= '' then write_state(state, 'reason', reason) end
  local expiry = string.format('%d', now + ttl * 1000)
  redis.call('PEXPIREAT', STATE_PREFIX .. id, expiry)
  if not unwritable then redis.call('PEXPIREAT', RESULTS_PREFIX .. id, expiry) end
  redis.call('ZREM', LEASES, state.ticket)
  redis.pcall('XDEL', REQUESTS, entry_id)
  redis.call('UNLINK', PROGRESS_PREFIX .. id, CANCEL_PREFIX .. id)
  blobs = state.blobs or blobs -- The worker may never have read the entry.
  if outcome == 'failed' then
    bury(entry_id, id, reason, excerpt, payload, blobs)
  else
    delete_blobs(id, blobs)
  end
  for field in pairs(state) do
    if string.sub(field, 1, 7) == 'notify:' then notify(string.sub(field, 8), id, outcome) end
  end
  return record_usage(id, outcome, ...)
end

local function end_lease(state, action, unwritable, at)
  if action == 'finish' then
    local rest = at + 7 + ARGV[at + 6]
    if not finish(state, unwritable, unpack(ARGV, rest, rest + FINISH_ARGUMENTS - 1)) then return 'unaccounted' end
  elseif action == 'abandon' then
    release_after_lapse(state)
  else
    if action == 'acquit' then write_state(state, 'suspicion', 0, 'lapses_alone', 0) end
    release(state)
  end
end

-- Stores a commit that is its owner's next. `charged` is what `account` has paid for the request so far.
local function store(id, at, account, charged)
  local ticket, number, action, progress, tokens = ARGV[at], unpack(ARGV, at + 2, at + 5)
  local unwritable = append(id, at)
  if unwritable and action ~= 'finish' then
    local state = read_state(ticket)
    write_state(state, 'verdict', 'failed', 'reason', 'the key ' .. unwritable .. ' cannot be written')
    release(state)
    return 'lost'
  end
  if action == 'append' or action == 'finish' or progress ~= '' then
    if tokens ~= '0' and account and account ~= '' then
      charge(account_at(account), tokens - charged)
      redis.call('HSET', STATE_PREFIX .. id, 'commit', number, 'tokens', tokens)
    else
      redis.call('HSET', STATE_PREFIX .. id, 'commit', number)
    end
  end
  if action ~= 'append' then return end_lease(read_state(ticket), action, unwritable, at) end
end

local function commit(at)
  local ticket, token, number, action = unpack(ARGV, at, at + 3)
  local id = id_of(ticket)
  local owner, last_number, deadline, account, charged, version =
    unpack(redis.pcall('HMGET', STATE_PREFIX .. id, 'token', 'commit', 'deadline', 'account', 'tokens', 'v'))
  if owner ~= token then return 'lost' end
  if is_newer_version(version) then return 'lost' end
  -- The network may deliver a call after its repeat and later ones. Nobody waits for its reply.
  if tonumber(number) < tonumber(last_number) then return end

  if last_number ~= number then -- otherwise there is nothing new, or this call repeats one whose reply was lost
    if action == 'keep' or last_number + 1 ~= tonumber(number) then
      -- A promoted replica lacks earlier commits. Whoever claims it next goes on from what is stored.
      release(read_state(ticket))
      return 'lost'
    end
    local verdict = store(id, at, account, charged)
    if verdict then return verdict end
  end

  if action == 'append' or action == 'keep' then
    if renews then redis.call('ZADD', LEASES, now + policy.lease_ms, ticket) end
    return interruption(id, deadline)
  end
end

-- These fail, before anything is written, if a key has the wrong type.
redis.call('ZCARD', LEASES)
redis.call('ZCARD', LINES)
local stopped, position, at = {}, 0, FIRST_REQUEST
while at <= #ARGV do
  local verdict, action = commit(at), ARGV[at + 3]
  if verdict then
    table.insert(stopped, position)
    table.insert(stopped, verdict)
  end
  position = position + 1
  at = at + (action == 'keep' and 4 or 7 + ARGV[at + 6] + (action == 'finish' and FINISH_ARGUMENTS or 0))
end
save_accounts()
trim_dead_payloads()

-- With nothing waiting, the worker's next claim may be a while away.
local offer = finished > 0 and own_offer()
if offer then
  offer.running, offer.has_room = math.max(offer.running - finished, 0), true
  save_offer(offer)
end
return stopped
