#!lua flags=allow-oom
-- Indexes new entries, and leases the next requests to the calling worker: by priority, then fair share, then
-- affinity, then arrival. Start at the end of the file, which lists the steps.
--
-- A lease is a deadline in LEASES and the caller's random token in the request's state; see `grant`. commit.lua
-- writes only for that token, and renews the deadline. If the holder dies, the next claim by any worker has
-- sweep.lua release the lapsed lease, and the next to lease the request takes over from its stored progress.
--
-- @include requests.lua
-- @include scheduler.lua
-- @key CANCELS                     stream of the ids that producers have cancelled
-- @key LAST_CLAIM                  list: the caller's latest token and tickets, in case the reply is lost
-- @arg token                       the fencing token, which is the same only when a call is retried
-- @arg worker                      the caller's name
-- @arg served_model                name@revision
-- @arg waits_for_index: boolean    start nothing while a more urgent entry may still be unread
-- @arg has_swept: boolean          if not, the call stops short of leasing when sweep.lua has work to do
-- @arg trusted_until: number       see sweep.lua
-- The other arguments are the fields of the caller's Capacity.
-- @arg slots: number
-- @arg tokens: number
-- @arg terminal: number
-- @arg takes_quarantined: boolean
-- @arg running: number
-- @arg has_unstarted: boolean
-- @arg max_priority: number
-- @arg preemptible: list

-- These bound one call's work, since Redis serves nobody else meanwhile.
local MAX_TICKETS, MAX_REJECTED, MAX_RATED = 256, 32, 2048
local MAX_INDEXED_ENTRIES, MAX_INDEXED_BYTES = 256, 1024 * 1024
local MAX_INLINE_ENTRY_BYTES, MAX_CLAIMED_BYTES = 16 * 1024, 32 * 1024 * 1024

local more = false -- whether one of those bounds left work for the next call
local left_to_others = false -- whether the next request suits another worker better
local claims, claimed_tickets, claimed_bytes = {}, {}, 0

-- The revision of a local folder ends in +digest, which a request's state may lack.
local digest = string.match(served_model, '%+%x+$') or ''
local model = string.sub(served_model, 1, -#digest - 1)

local report = own_report() or { name = policy.instance }
report.running, report.lapses_at = running, now + REPORT_MS

---- Indexing. Only the fields that order or route a request are read, and leniently, because the worker that claims
-- it refuses a malformed field with a proper message. Every worker reads as the same consumer and with NOACK, so
-- the group has no pending entries or dead consumers to clean up.
local index_new_entries
do -- Lua allows 200 locals at once, so this block keeps its helpers to itself.
  local GROUP, CONSUMER = 'workers', 'index'

  local function valid_integer(text, lowest, limit)
    local number = text and #text <= 17 and string.find(text, '^-?%d+$') and tonumber(text)
    if number and number >= lowest and number < limit then return text end
  end

  -- The hash of a group's affinity has one more digit, which marks it as such in a tenant queue's member.
  local function hash_affinity(affinity)
    return short_hash(affinity) .. (string.sub(affinity, 1, #'group:') == 'group:' and 'f' or '')
  end

  -- Returns how many sequences a request runs at once. Decoding its body could stall Redis, so this only searches a
  -- bounded part for the options. The worker corrects a wrong estimate, and hands back what does not fit.
  local SEARCHED_BYTES, SAMPLING_BYTES, MAX_WIDTH = 32 * 1024, 4096, 65535

  local function estimate_width(fields)
    local body, width = fields.json or fields.body or '', 1
    if #body > 2 * SEARCHED_BYTES then
      body = string.sub(body, 1, SEARCHED_BYTES) .. string.sub(body, -SEARCHED_BYTES)
    end
    local start = string.find(body, fields.json and '"sampling"' or '\168sampling', 1, true)
    local sampling = start and string.sub(body, start, start + SAMPLING_BYTES)
    for _, name in ipairs(sampling and { 'n', 'best_of', 'beam_width' } or {}) do
      local key = fields.json and '"' .. name .. '"' or string.char(0xa0 + #name) .. name
      local _, last = string.find(sampling, key, 1, true)
      local value
      if last and fields.json then
        value = tonumber(string.match(sampling, '^%s*:%s*(%d+)', last + 1))
      elseif last then -- A msgpack integer is its first byte, or else the one or two bytes after a marker.
        local marker, high, low = string.byte(sampling .. '\0\0\0', last + 1, last + 3)
        value = marker < 0x80 and marker or marker == 0xcc and high or marker == 0xcd and high * 256 + low
      end
      width = math.max(width, value or 1)
    end
    return math.min(width, MAX_WIDTH)
  end

  local function create_state(ticket, fields, size, blobs, excess)
    local flat = { 'v', STORED_VERSION, 'status', 'waiting', 'worker', '', 'attempts', 0, 'ticket', ticket,
      'priority', valid_integer(fields.priority, -2 ^ 31, 2 ^ 31) or 0, 'size', size, 'blobs', blobs,
      'width', estimate_width(fields) }
    local function set(name, value)
      if value then flat[#flat + 1], flat[#flat + 2] = name, value end
    end
    set('entry_version', valid_integer(fields.v, 2, 2 ^ 31))
    set('deadline', valid_integer(fields.deadline, 0, 2 ^ 53))
    set('result_ttl', valid_integer(fields.result_ttl, 1, 2 ^ 31))
    set('tenant', fields.tenant and #fields.tenant <= 256 and fields.tenant)
    set('affinity', fields.affinity and #fields.affinity <= 256 and hash_affinity(fields.affinity))
    set('json', fields.json and 1)
    if valid_name(fields.notify) then set('notify:' .. fields.notify, 1) end
    local state = { ticket = ticket }
    write_state(state, unpack(flat))
    if excess then write_state(state, 'verdict', 'too_large', 'reason', excess, 'digest', excess) end
    expire_blobs(id_of(ticket), blobs, policy.until_ended_seconds)
    return state
  end

  -- Enqueues or rejects one entry, and returns its size in bytes.
  local function index_entry(entry_id, flat)
    local size, fields, blob_numbers = 0, {}, {}
    for i = 1, #flat, 2 do
      size = size + #flat[i] + #flat[i + 1]
      fields[flat[i]] = flat[i + 1]
      local number = #flat[i] <= #'aux999999999_ref' and string.match(flat[i], '^aux([1-9]%d*)_ref$')
      if number and #blob_numbers < policy.max_fields then table.insert(blob_numbers, number) end
    end
    local excess
    if size > policy.max_entry_bytes then
      excess = string.format('the entry has %d bytes; the limit is %d', size, policy.max_entry_bytes)
    elseif #flat / 2 > policy.max_fields then
      excess = string.format('the entry has %d fields; the limit is %d', #flat / 2, policy.max_fields)
    end
    -- Reading an oversized entry stalls Redis, so that must never happen a second time.
    if excess then redis.call('XDEL', REQUESTS, entry_id) end

    local id, blobs = valid_name(fields.id or entry_id), table.concat(blob_numbers, ' ')
    local entry = { entry_id = entry_id, id = id, notify = valid_name(fields.notify), excess = excess, blobs = blobs }
    local ticket = id and ticket_of(entry_id, id)
    local original = id and redis.pcall('HMGET', STATE_PREFIX .. id, 'ticket', 'outcome')
    if not id then
      entry.reason = 'the id is not 1 to 128 characters of A-Z a-z 0-9 . _ : -'
      reject(entry)
    elseif failed(original) then
      entry.reason = 'the key ' .. STATE_PREFIX .. id .. ' is not a hash'
      reject(entry)
    elseif not original[1] then
      enqueue(create_state(ticket, fields, size, blobs, excess))
    elseif original[1] ~= ticket then -- The same ticket comes again only if someone has reset the group.
      entry.outcome = original[2] or nil
      reject(entry)
    end
    return size
  end

  local function read_next_entry()
    local command = { 'XREADGROUP', 'GROUP', GROUP, CONSUMER, 'COUNT', 1, 'NOACK', 'STREAMS', REQUESTS, '>' }
    local reply = redis.pcall(unpack(command))
    if failed(reply) then
      redis.call('XGROUP', 'CREATE', REQUESTS, GROUP, '0', 'MKSTREAM')
      reply = redis.call(unpack(command))
    end
    return reply and reply[1][2][1]
  end

  local function last_indexed_id()
    for _, flat in ipairs(redis.call('XINFO', 'GROUPS', REQUESTS)) do
      local group = to_map(flat)
      if group.name == GROUP then return group['last-delivered-id'] end
    end
  end

  -- Returns whether the index has caught up with the stream, and the last stream ID in the index.
  function index_new_entries()
    local bytes, last_id = 0, nil
    for _ = 1, MAX_INDEXED_ENTRIES do
      local entry = read_next_entry()
      if not entry then return true, last_id or last_indexed_id() end
      last_id = entry[1]
      bytes = bytes + index_entry(entry[1], entry[2])
      if bytes >= MAX_INDEXED_BYTES then break end
    end
    return false, last_id
  end
end

---- Choosing within one priority. Fair share says which request is next, and affinity may look a bounded way past it.
local WINDOW_PER_WORKER, MAX_WINDOW = 32, 256
local LEAD_IN_REQUESTS = 2 -- how far ahead of its turn a tenant queue may be served
-- These say how well a request suits the caller, best first. A HELD request is left for its home.
local OWN, BORROWED, FOREIGN, HELD = 1, 2, 3, 4

local num_rated = 0
local retry_ms = 50 -- after leaving a request to its home, which may not take it

local function is_overloaded(peer, caller)
  return peer.running >= 1.5 * caller.running + 8
end

-- A new affinity goes to the worker with the fewest, so that caches fill evenly. Returns false if that is the caller.
local function promise_home(caller, affinity)
  local fewest = caller.name
  for name, peer in pairs(peers()) do
    if peer.has_room and not is_overloaded(peer, caller) and count_homes(name) < count_homes(fewest) then
      fewest = name
    end
  end
  return fewest ~= caller.name and set_home(fewest, affinity, true)
end

local function rate(caller, member, is_urgent)
  num_rated = num_rated + 1
  local ticket, affinity = string.match(member, ' (%S+) (%x*)$')
  if affinity == '' then return OWN end
  local is_new = math.abs(now - arrival_of(ticket)) < HOLD_MS
  local home = live_home(affinity) or is_new and promise_home(caller, affinity)
  if not home or home.worker == caller.name then return OWN end

  local peer = peers()[home.worker]
  if affinity == caller.borrowed and (not peer.has_room or peer.running >= caller.running + 2) then return BORROWED end
  -- A full home is worth a short wait only to a caller that has plenty to do meanwhile.
  local may_wait = peer.has_room or not (home.promised or is_urgent or 2 * caller.running <= peer.running)
  if is_new and may_wait and not is_overloaded(peer, caller) then
    retry_ms = 5
    return HELD
  end
  -- Splitting a group computes its prefix twice, which only a caller that is running out of work should do.
  if #affinity > 16 and not (home.promised or is_urgent) and 4 * caller.running > peer.running then return HELD end
  return home.promised and OWN or FOREIGN
end

-- Returns the account and the member that suit the caller best, and whether that member is first in its queue.
local function search_window(caller, priority, is_urgent)
  peers() -- This sets `num_workers`.
  local window = math.min(WINDOW_PER_WORKER * num_workers, MAX_WINDOW)
  local turns = redis.call('ZRANGE', TURNS_PREFIX .. priority, 0, window / 2 - 1, 'WITHSCORES')
  local depth, lead = math.ceil(2 * window / #turns), LEAD_IN_REQUESTS * mean_cost(level_of(priority))
  local best, best_rating = {}, HELD
  for i = 1, #turns, 2 do
    local account = account_named(turns[i])
    if turns[i + 1] - turns[2] > lead / account.weight then break end
    for position, member in ipairs(first_members(account, depth)) do
      local rating = position == 1 and account.passed >= window and OWN or rate(caller, member, is_urgent)
      if rating == OWN then return account, member, position == 1 end
      if rating < best_rating then best, best_rating = { account, member, position == 1 }, rating end
    end
  end
  return unpack(best)
end

-- A request that needs more slots than the caller has goes to the worker with the most, where it starts in the free
-- ones. An engine starts the oldest first, so it must not take the slots of a request that has yet to start.
local function is_too_wide(ticket)
  if slots <= 0 or (tonumber(redis.pcall('HGET', STATE_PREFIX .. id_of(ticket), 'width')) or 1) <= slots then return end
  if has_unstarted or #claims > 0 then return true end
  for _, peer in pairs(peers()) do
    if peer.has_room and (peer.slots or 0) > slots then return true end
  end
end

-- Takes the next request out of its tenant queue and returns its ticket, or nil if it is left to another worker.
-- Some tenant queue of this priority must have a member. `is_urgent` says that the caller would preempt for it.
local function choose(caller, priority, is_urgent)
  local in_turn = next_account(priority)
  local account, member, is_first = in_turn, first_members(in_turn, 1)[1], true
  if not member then
    leave_tenant_queue(in_turn, '')
    return choose(caller, priority, is_urgent)
  end
  if rate(caller, member, is_urgent) ~= OWN then
    account, member, is_first = search_window(caller, priority, is_urgent)
    if not account then return nil end
  end
  local ticket = string.match(member, ' (%S+) ')
  if is_too_wide(ticket) then return nil end
  if account ~= in_turn then
    in_turn.passed, changed_accounts[in_turn] = in_turn.passed + 1, true
  end
  account.passed = is_first and 0 or account.passed + 1
  -- The virtual clock moves with every claim, so that a stream of new tenants cannot keep an old one waiting.
  local level = level_of(in_turn.priority)
  level.clock = math.max(level.clock, in_turn.served + mean_remainder(level) / in_turn.weight)
  leave_tenant_queue(account, member)
  return ticket
end

---- Leasing.

local function progress_length(id)
  local length = redis.pcall('LLEN', PROGRESS_PREFIX .. id)
  return not failed(length) and length or nil
end

local function grant(state)
  local ticket, entry_id, size = state.ticket, entry_id_of(state.ticket), tonumber(state.size)
  redis.call('ZADD', LEASES, now + policy.lease_ms, ticket)
  write_state(state, 'status', 'running', 'worker', worker, 'token', token, 'commit', 0)
  if not state.verdict then
    write_state(state, 'attempts', tonumber(state.lapses or 0) + 1, 'model', model)
    if digest ~= '' then write_state(state, 'model_digest', digest) end
  end
  local entry = size <= MAX_INLINE_ENTRY_BYTES and redis.call('XRANGE', REQUESTS, entry_id, entry_id)[1]
  claimed_bytes = claimed_bytes + size
  table.insert(claimed_tickets, ticket)
  table.insert(claims, { map = {
    ticket = ticket, size = size, width = tonumber(state.width or 1), fields = entry and entry[2] or {},
    priority = tonumber(state.priority), deadline = state.deadline, tenant = state.tenant, json = state.json,
    attempts = tonumber(state.attempts), quarantined = is_quarantined(state),
    progress_length = state.model == model and progress_length(id_of(ticket)) or 0,
    error_code = state.verdict, error_message = state.reason,
  } })
end

-- A retry after a lost reply gets the same leases again, and no others. Returns whether there were any.
local function regrant_lost_claim()
  if redis.call('LINDEX', LAST_CLAIM, 0) ~= token then return false end
  for _, ticket in ipairs(redis.call('LRANGE', LAST_CLAIM, 1, -1)) do
    local state = read_state(ticket)
    if state and state.token == token and state.commit == '0' then grant(state) end
  end
  return #claims > 0
end

local function set_error_if_unrunnable(state)
  local id = id_of(state.ticket)
  local code, length = abort_code(id, state.deadline), progress_length(id)
  if code then
    write_state(state, 'verdict', code)
  elseif not length then
    write_state(state, 'verdict', 'failed', 'reason', 'the key ' .. PROGRESS_PREFIX .. id .. ' is not a list')
  elseif length > 0 and (state.model ~= model or (state.model_digest or digest) ~= digest) then
    write_state(state, 'verdict', 'model_changed', 'reason', 'the request was begun by ' .. tostring(state.model) ..
      (state.model_digest or '') .. ', and the queue now serves ' .. served_model)
  end
end

-- Leases a ticket from WAITING or QUARANTINE and returns its state, unless the request cannot run on the caller.
local function try_lease(key, ticket)
  local state = pop(key, ticket)
  if not state then return end
  if not abort_code(id_of(ticket), state.deadline) and needs_newer_worker(state) then return defer(ticket) end
  redis.call('ZREM', DEADLINES, ticket)
  set_error_if_unrunnable(state)
  if state.verdict then return enqueue(state) end
  start_charging(state)
  if state.affinity then update_home(report, state) end
  grant(state)
  report.running = report.running + 1
  return state
end

local function claim_quarantined()
  for _, ticket in ipairs(redis.call('ZRANGE', QUARANTINE, 0, MAX_TICKETS - 1)) do
    if try_lease(QUARANTINE, ticket) then
      slots = 0
      return true
    end
  end
end

local function has_capacity()
  return slots > 0 and tokens > 0
end

local function any_peer_has_capacity()
  for _, peer in pairs(peers()) do
    if peer.has_room then return true end
  end
  return false
end

-- Past its capacity, the caller takes one more urgent request for each that it would preempt, if no peer can.
local function claim_waiting()
  local num_preempted = 0
  for _ = 1, MAX_TICKETS do
    local ticket, priority = unpack(redis.call('ZRANGE', WAITING, 0, 0, 'WITHSCORES'))
    if not ticket or tonumber(priority) > max_priority then return end
    local is_urgent = tonumber(priority) < tonumber(preemptible[num_preempted + 1] or priority)
    if not has_capacity() then
      left_to_others, retry_ms = is_urgent and any_peer_has_capacity(), 5
      if left_to_others or not is_urgent then return end
    end
    if claimed_bytes >= MAX_CLAIMED_BYTES or num_rated >= MAX_RATED then break end

    local oldest = read_state(ticket)
    if oldest then
      join_tenant_queue(oldest) -- The request is there already, unless someone removed fair share's keys.
      ticket = choose(report, digits(priority), is_urgent)
      left_to_others = not ticket
      if left_to_others then return end
    end
    -- A member of TENANT_QUEUES may have outlived its ticket in WAITING.
    local state = redis.call('ZREM', WAITING, ticket) == 1 and try_lease(WAITING, ticket)
    if state then
      if not has_capacity() then num_preempted = num_preempted + 1 end
      slots, tokens = slots - (state.width or 1), tokens - state.size / BYTES_PER_TOKEN
    end
  end
  more = true
end

local function claim_terminal()
  if terminal <= 0 then return end
  for _, ticket in ipairs(redis.call('ZRANGE', TERMINATING, 0, math.min(terminal, MAX_TICKETS) - 1)) do
    if claimed_bytes >= MAX_CLAIMED_BYTES then
      more = true
      return
    end
    local state = pop(TERMINATING, ticket)
    if state then grant(state) end
  end
end

-- The caller has one lease's time to run drop_rejected.lua on each entry, and then another worker gets it.
local function claim_rejected()
  local members = redis.call('ZRANGEBYSCORE', REJECTED, '-inf', now, 'LIMIT', 0, MAX_REJECTED)
  for _, member in ipairs(members) do
    redis.call('ZADD', REJECTED, now + policy.lease_ms, member)
  end
  more = more or #members == MAX_REJECTED
  return members
end

---- The call itself.
local UNTRUSTED_RETRY_MS = 100

-- These keys seldom exist, and then one call stands for a look at each.
local function has_rare_keys()
  return redis.call('EXISTS', QUARANTINE, TERMINATING, DEFERRED, DEADLINES, REJECTED, CANCELS) > 0
end

-- If one of the queue's own keys has the wrong type, the script fails here, before anything is written.
for _, key in ipairs({ WAITING, LEASES, TENANT_QUEUES }) do
  redis.call('ZCARD', key)
end
for _, key in ipairs(has_rare_keys() and { QUARANTINE, TERMINATING, DEFERRED, DEADLINES, REJECTED } or {}) do
  redis.call('ZCARD', key)
end

local function first_score(key)
  return tonumber(redis.call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]) or math.huge
end

local caught_up, request_cursor = index_new_entries()
local is_rare = has_rare_keys()
local first_lapse, first_deadline = first_score(LEASES), is_rare and first_score(DEADLINES) or math.huge
if first_lapse > trusted_until then first_lapse = math.max(first_lapse, now + UNTRUSTED_RETRY_MS) end
if not has_swept then
  local recalls = is_rare and has_capacity() and now >= (report.next_look_at or 0) and redis.call('ZCARD', DEFERRED) > 0
  local has_cancels = is_rare and (tonumber(redis.pcall('XLEN', CANCELS)) or 0) > 0
  if recalls or has_cancels or math.min(first_lapse, first_deadline) <= now then
    save_accounts()
    return { map = { needs_sweep = true, caught_up = caught_up, recalls = recalls } }
  end
end

local is_retry = regrant_lost_claim()
if not is_retry then
  if (caught_up or not waits_for_index) and not (is_rare and takes_quarantined and claim_quarantined()) then
    claim_waiting()
  end
  is_rare = has_rare_keys()
  if is_rare then claim_terminal() end
  if #claims > 0 then
    redis.call('DEL', LAST_CLAIM)
    redis.call('RPUSH', LAST_CLAIM, token, unpack(claimed_tickets))
    redis.call('PEXPIRE', LAST_CLAIM, policy.lease_ms)
  end
end
report.has_room, report.slots = has_capacity(), slots
save_report(report)
save_accounts()

local rejected, num_waiting = is_rare and claim_rejected() or {}, redis.call('ZCARD', WAITING)
local due_at = math.min(first_lapse, first_deadline, now + (left_to_others and retry_ms or policy.lease_ms))
local last_wake = redis.pcall('XREVRANGE', WAKE, '+', '-', 'COUNT', 1)[1]
return { map = {
  claims = claims, rejected = rejected, deferred_ids = deferred_ids,
  caught_up = caught_up, more = more or is_retry or not caught_up,
  waiting = left_to_others and 0 or num_waiting, priority = num_waiting > 0 and first_score(WAITING) or 0,
  quarantined = is_rare and redis.call('ZCARD', QUARANTINE) or 0,
  terminal = is_rare and redis.call('ZCARD', TERMINATING) or 0,
  now = now, ms_until_due = math.max(due_at - now, 0),
  request_cursor = request_cursor, wake_cursor = last_wake and last_wake[1] or '0-0',
} }
