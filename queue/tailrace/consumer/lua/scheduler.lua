-- The scheduling state that claims and commits both update: fair share, load reports, affinity, waiting and
-- releasing a lease. Redis builds every function here on every commit, so what only one script needs is in that script.
--
-- The ticket of an unfinished request is in one of the first five sorted sets.
-- @key WAITING        by priority
-- @key QUARANTINE     by priority: requests that may have crashed workers, and must run alone
-- @key TERMINATING    requests that have a terminal error, and need only their last result entry
-- @key DEFERRED       in text order: requests that only a newer worker can read
-- @key LEASES         running requests, by the moment at which the lease lapses
-- @key DEADLINES      sorted set: tickets of WAITING and QUARANTINE, by deadline
-- @key WAKE           capped stream on which idle workers block
-- @key TENANT_QUEUES  sorted set in text order: WAITING again, by priority and tenant; see `member_of`
-- @key TURNS_PREFIX   sorted set for each priority: its non-empty tenant queues, by virtual finish time
-- @key SHARE_PREFIX   record: a tenant queue's account, or a priority's level
-- @key WEIGHTS        hash: tenant -> weight
-- @key LOAD_REPORTS   hash: worker's instance -> record
-- @key HOME_PREFIX    record: an affinity's home
-- @key HOMES_PREFIX   sorted set for each worker: its affinities, by their last use

-- A producer's text is hashed before it goes into the name of a key or a member.
local function short_hash(text)
  return string.sub(redis.sha1hex(text), 1, 16)
end

-- A record is a table as msgpack, which unlike cjson keeps every digit of a number.
local function encode_record(record)
  record.v = STORED_VERSION
  return cmsgpack.pack(record)
end

local function decode_record(packed)
  if type(packed) ~= 'string' then return nil end
  local _, record = pcall(cmsgpack.unpack, packed)
  return type(record) == 'table' and record.v == STORED_VERSION and record or nil
end

local function read_record(key)
  return decode_record(redis.pcall('GET', key))
end

local function write_record(key, record, seconds)
  redis.call('SET', key, encode_record(record), unpack(seconds and { 'EX', seconds } or {}))
end

---- Fair share, as weighted fair queueing. One tenant's requests at one priority form a tenant queue, and the
-- queue with the earliest virtual finish time goes next. Each queue has an account:
--   line      the queue's name, `priority:hash of tenant`
--   served    its tokens so far, each divided by the weight at the time
--   running   how many of its requests are leased
--   waits     whether it has a waiting request
--   passed    how many claims in a row skipped its first request for the sake of affinity
-- Each priority has a level, with the virtual `clock` and decaying sums over the requests that have finished.
local ACCOUNT_SECONDS = 60 -- how long an account outlives its last request or token
local DECAY = 0.98
local INITIAL_REMAINDER, INITIAL_COST = 32, 256 -- tokens, until a request has finished
local BYTES_PER_TOKEN = 3 -- an estimate, which the first commit corrects

local levels, accounts, changed_accounts = {}, {}, {}

local function level_of(priority)
  if not levels[priority] then
    if failed(redis.pcall('ZCARD', TURNS_PREFIX .. priority)) then redis.call('UNLINK', TURNS_PREFIX .. priority) end
    levels[priority] = read_record(SHARE_PREFIX .. priority)
      or { clock = 0, requests = 0, tokens = 0, output = 0, squares = 0 }
  end
  return levels[priority]
end

local function account_named(name)
  if not accounts[name] then
    local priority = string.match(name, '^[^:]+')
    local level = level_of(priority)
    accounts[name] = read_record(SHARE_PREFIX .. name)
      or { line = name, priority = priority, served = level.clock, weight = 1, running = 0, passed = 0 }
  end
  return accounts[name]
end

local function account_of(state)
  return account_named(string.format('%d:%s', state.priority, short_hash(state.tenant or '')))
end

local function weight_of(state)
  local stored = redis.pcall('HGET', WEIGHTS, state.tenant or '')
  local weight = type(stored) == 'string' and tonumber(stored)
  return weight and weight >= policy.min_weight and weight <= policy.max_weight and weight or 1
end

-- The tokens that a running request has yet to generate, on average. Long requests count more, as they run longer.
local function mean_remainder(level)
  return level.output > 0 and level.squares / level.output / 2 or INITIAL_REMAINDER
end

local function mean_cost(level)
  return level.requests > 0 and level.tokens / level.requests or INITIAL_COST
end

-- The virtual finish time includes the tokens to come from running requests and the next one. Otherwise the
-- queue that is behind would take every free slot and overshoot.
local function rank(account)
  if not account.waits then return redis.call('ZREM', TURNS_PREFIX .. account.priority, account.line) end
  local to_come = (account.running + 1) * mean_remainder(level_of(account.priority))
  redis.call('ZADD', TURNS_PREFIX .. account.priority, account.served + to_come / account.weight, account.line)
end

local function next_account(priority)
  local name = redis.call('ZRANGE', TURNS_PREFIX .. priority, 0, 0)[1]
  return name and account_named(name)
end

local function member_of(account, state)
  return account.line .. ' ' .. state.ticket .. ' ' .. (state.affinity or '')
end

local function first_members(account, count)
  local name = account.line
  return redis.call('ZRANGE', TENANT_QUEUES, '[' .. name .. ' ', '(' .. name .. '!', 'BYLEX', 'LIMIT', 0, count)
end

-- A queue that was empty starts no earlier than the others, so an idle tenant saves up no credit.
local function join_tenant_queue(state)
  local account = account_of(state)
  redis.call('ZADD', TENANT_QUEUES, 0, member_of(account, state))
  if not account.waits then
    local ahead = next_account(account.priority)
    account.served = math.max(account.served, level_of(account.priority).clock, ahead and ahead.served or 0)
    account.waits, account.weight, account.passed = true, weight_of(state), 0
    changed_accounts[account] = true
  end
  rank(account)
end

local function leave_tenant_queue(account, member)
  redis.call('ZREM', TENANT_QUEUES, member)
  account.waits = #first_members(account, 1) > 0
  changed_accounts[account] = true
  rank(account)
end

local function charge(account, tokens)
  account.served = account.served + tokens / account.weight
  changed_accounts[account] = true
end

-- The prompt's estimate is capped, because an entry may be mostly tensors and the virtual clock never goes back.
local function start_charging(state)
  local account = account_of(state)
  local tokens = state.tokens
    or math.ceil(math.min(state.size / BYTES_PER_TOKEN, mean_cost(level_of(account.priority))))
  account.weight, account.running = weight_of(state), account.running + 1
  charge(account, tokens - (state.tokens or 0))
  write_state(state, 'account', account.line, 'tokens', tokens)
  rank(account)
end

local function stop_charging(state)
  if (state.account or '') == '' then return end
  local account = account_named(state.account)
  account.running = math.max(account.running - 1, 0)
  changed_accounts[account] = true
  write_state(state, 'account', '')
end

local function record_length(state, prompt_tokens, output_tokens)
  local level = level_of(account_named(state.account).priority)
  level.requests = level.requests * DECAY + 1
  level.tokens = level.tokens * DECAY + prompt_tokens + output_tokens
  level.output = level.output * DECAY + output_tokens
  level.squares = level.squares * DECAY + output_tokens * output_tokens
end

-- A script that touches an account ends with this. A level lives as long as any of its accounts.
local function save_accounts()
  local changed_levels = {}
  for account in pairs(changed_accounts) do
    changed_levels[account.priority] = level_of(account.priority)
    if account.waits then rank(account) end
    write_record(SHARE_PREFIX .. account.line, account, not account.waits and ACCOUNT_SECONDS)
  end
  for priority, level in pairs(changed_levels) do
    local is_idle = redis.call('EXISTS', TURNS_PREFIX .. priority) == 0
    write_record(SHARE_PREFIX .. priority, level, is_idle and ACCOUNT_SECONDS)
  end
end

---- Load reports, which are all that a claim knows of the other workers. A report has `name`, `lapses_at`,
-- `running`, `has_room`, the free `slots`, and `borrowed`: the affinity that the worker last took from another's
-- home, and so has cached.
local HOLD_MS = math.ceil(policy.affinity_seconds * 1000)
local REPORT_MS = 4 * HOLD_MS

local peer_reports, num_workers

local function own_report()
  return decode_record(redis.pcall('HGET', LOAD_REPORTS, policy.instance))
end

-- Returns the reports, by name, of the other workers that run or would take something.
local function peers()
  if peer_reports then return peer_reports end
  peer_reports, num_workers = {}, 1
  local stored = redis.pcall('HGETALL', LOAD_REPORTS)
  for name, packed in pairs(failed(stored) and {} or to_map(stored)) do
    local report = decode_record(packed)
    if not report or report.lapses_at <= now then
      redis.call('HDEL', LOAD_REPORTS, name)
    elseif name ~= policy.instance and (report.has_room or report.running > 0) then
      peer_reports[name], num_workers = report, num_workers + 1
    end
  end
  return peer_reports
end

local function save_report(report)
  local added = redis.pcall('HSET', LOAD_REPORTS, report.name, encode_record(report))
  if added == 1 then peers() end -- A worker that joins clears away the reports of those that have gone.
  if not failed(added) then redis.call('PEXPIRE', LOAD_REPORTS, REPORT_MS) end
end

---- Affinity. An affinity's home is the worker that has its prefix cached, or that is `promised` its first
-- request. A home counts only while that worker has a load report.
local HOME_SECONDS, HOMES_PER_WORKER = 600, 1024
local MIN_CACHED_PROMPT_TOKENS = 64

local homes, home_counts = {}, {}

local function count_homes(name)
  home_counts[name] = home_counts[name] or redis.call('ZCARD', HOMES_PREFIX .. name)
  return home_counts[name]
end

local function stored_home(affinity)
  if homes[affinity] == nil then homes[affinity] = read_record(HOME_PREFIX .. affinity) or false end
  return homes[affinity]
end

local function live_home(affinity)
  local home = stored_home(affinity)
  return home and (home.worker == policy.instance or peers()[home.worker]) and home
end

local function evict_home(name, affinity)
  redis.call('ZREM', HOMES_PREFIX .. name, affinity)
  home_counts[name] = nil
  local home = stored_home(affinity)
  if home and home.worker == name then
    redis.call('DEL', HOME_PREFIX .. affinity)
    homes[affinity] = false
  end
end

local function set_home(name, affinity, promised)
  local key, former = HOMES_PREFIX .. name, stored_home(affinity)
  if former and former.worker ~= name then evict_home(former.worker, affinity) end
  homes[affinity], home_counts[name] = { worker = name, promised = promised }, nil
  write_record(HOME_PREFIX .. affinity, homes[affinity], HOME_SECONDS)
  redis.call('ZADD', key, now, affinity)
  redis.call('EXPIRE', key, HOME_SECONDS)
  local used_before = count_homes(name) > HOMES_PER_WORKER and '+inf' or now - HOME_SECONDS * 1000
  for _, oldest in ipairs(redis.call('ZRANGEBYSCORE', key, '-inf', used_before, 'LIMIT', 0, 2)) do
    evict_home(name, oldest)
  end
  return homes[affinity]
end

-- Moving a home costs a prefill, so a home moves only where that evens out the counts.
local function has_too_many_homes(name, other_name)
  return count_homes(name) >= count_homes(other_name) + 2
end

-- A worker that starts a request either becomes its affinity's home or borrows the affinity.
local function update_home(caller, state)
  local home = live_home(state.affinity)
  local has_run = home and not home.promised
  write_state(state, 'at_home', has_run and home.worker == caller.name and 1 or 0)
  if has_run and home.worker ~= caller.name and not has_too_many_homes(home.worker, caller.name) then
    caller.borrowed = state.affinity
  else
    set_home(caller.name, state.affinity)
  end
end

-- A home whose cache has evicted the prefix gives up the affinity, if another worker has fewer.
local function leave_home_after_miss(state, prompt_tokens, cached_tokens)
  local is_miss = prompt_tokens >= MIN_CACHED_PROMPT_TOKENS and cached_tokens * 8 < prompt_tokens
  if state.at_home ~= '1' or not is_miss then return end
  for name in pairs(peers()) do
    if has_too_many_homes(policy.instance, name) then return evict_home(policy.instance, state.affinity) end
  end
end

---- Moving a request between the sorted sets.

-- A worker that was lost after a commit says less against the request than one that was lost before any.
local LAPSE_WITHOUT_PROGRESS, LAPSE_WITH_PROGRESS = 3, 1
local WAKE_LENGTH, WAKE_SECONDS = 16, 60

local function is_quarantined(state)
  return tonumber(state.suspicion or 0) >= policy.shared_attempts * LAPSE_WITHOUT_PROGRESS
end

-- Puts a request that has no lease where the next claim looks for it.
local function enqueue(state)
  local code = not state.verdict and abort_code(id_of(state.ticket), state.deadline)
  if code then write_state(state, 'verdict', code) end
  if state.verdict then
    redis.call('ZADD', TERMINATING, 0, state.ticket)
    return
  end
  redis.call('ZADD', is_quarantined(state) and QUARANTINE or WAITING, state.priority, state.ticket)
  if not is_quarantined(state) then join_tenant_queue(state) end
  if state.deadline then redis.call('ZADD', DEADLINES, state.deadline, state.ticket) end
end

-- Without `state`, the request's member of TENANT_QUEUES stays until `choose` comes to it.
local function dequeue(ticket, state)
  if redis.call('ZREM', WAITING, ticket) == 1 and state then
    local account = account_of(state)
    leave_tenant_queue(account, member_of(account, state))
  end
  redis.call('ZREM', QUARANTINE, ticket)
  redis.call('ZREM', DEFERRED, ticket)
  redis.call('ZREM', DEADLINES, ticket)
end

local function wake_workers()
  if not failed(redis.pcall('XADD', WAKE, 'MAXLEN', WAKE_LENGTH, '*', 'at', now)) then
    redis.call('EXPIRE', WAKE, WAKE_SECONDS)
  end
end

-- A request whose state, entry or progress is too new for the caller waits in DEFERRED, where it blocks no other
-- request, until a worker that can read it recalls it.
local deferred_ids = {}

local function defer(ticket)
  redis.call('ZADD', DEFERRED, 0, ticket)
  table.insert(deferred_ids, id_of(ticket))
end

-- Removes a ticket from a sorted set and returns its state. Without a readable state, it is deferred or rejected.
local function pop(key, ticket)
  redis.call('ZREM', key, ticket)
  local state, is_newer = read_state(ticket)
  if state then return state end
  dequeue(ticket)
  if is_newer then return defer(ticket) end
  redis.call('UNLINK', PROGRESS_PREFIX .. id_of(ticket))
  redis.call('EXPIRE', RESULTS_PREFIX .. id_of(ticket), digits(policy.result_ttl_seconds), 'NX')
  reject({ entry_id = entry_id_of(ticket), id = id_of(ticket), reason = 'its state key was removed' })
end

-- Ends a lease and requeues the request with its progress. Clearing the token fences off the former holder.
local function release(state)
  redis.call('ZREM', LEASES, state.ticket)
  write_state(state, 'status', 'waiting', 'token', '')
  stop_charging(state)
  enqueue(state)
  wake_workers()
end

-- Releases a request whose worker was lost. Enough losses quarantine the request, and more make it fail.
--
-- A worker that has only stalled takes its loss back when it returns; see `pardon` in commit.lua. One that is still
-- connected has probably stalled, so its loss counts only if it has not returned by the time of the next.
local function release_after_loss(state, is_connected)
  local lapses = tonumber(state.lapses or 0) + 1
  local weight = tonumber(state.commit) > 0 and LAPSE_WITH_PROGRESS or LAPSE_WITHOUT_PROGRESS
  local suspicion = tonumber(state.suspicion or 0) + (is_connected and 0 or weight)
    + tonumber(state['loss:' .. (state.uncounted or '')] or 0)
  if (state.token or '') ~= '' then write_state(state, 'loss:' .. state.token, weight) end
  if is_quarantined(state) and not state.verdict then
    write_state(state, 'lapses_alone', tonumber(state.lapses_alone or 0) + 1)
    if suspicion >= (policy.shared_attempts + policy.isolated_attempts) * LAPSE_WITHOUT_PROGRESS then
      write_state(state, 'verdict', 'failed', 'reason', string.format(
        'workers were lost %d times while running this request, %d of them with no other request running',
        lapses, state.lapses_alone))
    end
  end
  write_state(state, 'lapses', lapses, 'suspicion', suspicion, 'uncounted', is_connected and state.token or '')
  release(state)
end
