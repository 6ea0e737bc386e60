-- What Redis stores for one request: its ticket, state, blobs and dead letter. Every worker script includes this.
--
-- Scripts do not roll back, so a key that a request can name is first touched through pcall.
--
-- No key that ends in PREFIX exists. Each is the start of a family of keys, and declaring it makes a Cluster
-- answer TRYAGAIN for as long as the slot migrates, before the script has written anything.
-- @key REQUESTS             stream of entries, each deleted when its request ends
-- @key STATE_PREFIX         hash; see `read_state`
-- @key RESULTS_PREFIX       stream of result entries
-- @key PROGRESS_PREFIX      list of deltas, from which another worker resumes the request
-- @key CANCEL_PREFIX        exists if the request is cancelled
-- @key BLOB_PREFIX          string: a tensor that was too large for the entry
-- @key DONE_PREFIX          stream for each `notify` name
-- @key REJECTED             sorted set: entries that will not run, as JSON, by when to pass them to a worker
-- @key DEAD                 capped stream of dead letters
-- @key DEAD_PAYLOAD_PREFIX  string: a dead letter's entry, kept for a retry
-- @key PRESENCE_PREFIX      not a key but a shard channel for each worker's instance; see presence.py
-- @arg policy: json         the caller's QueuePolicy, and the further settings that Consumer adds

local STORED_VERSION = 1

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function failed(reply)
  return type(reply) == 'table' and reply.err ~= nil
end

-- Redis 7.2.0 to 7.2.4 would pass the number 100000000 to a command as 1e+8, which is not an integer there.
local function digits(number)
  return string.format('%d', number)
end

local function to_map(flat)
  local map = {}
  for i = 1, #flat, 2 do
    map[flat[i]] = flat[i + 1]
  end
  return map
end

local function valid_name(text)
  if text and #text <= 128 and string.find(text, '^[A-Za-z0-9._:-]+$') then return text end
end

-- A ticket stands for a request in the sorted sets. It is the entry's stream ID, padded so that text order is
-- arrival order, and then the request's id. redis_io/keys.py reads the same layout.
local DIGITS = 20

local function ticket_of(entry_id, id)
  local ms, sequence = string.match(entry_id, '(%d+)-(%d+)')
  return string.rep('0', DIGITS - #ms) .. ms .. string.rep('0', DIGITS - #sequence) .. sequence .. id
end

local function id_of(ticket)
  return string.sub(ticket, 2 * DIGITS + 1)
end

local function arrival_of(ticket)
  return tonumber(string.sub(ticket, 1, DIGITS))
end

local function entry_id_of(ticket)
  local ms, sequence = string.sub(ticket, 1, DIGITS), string.sub(ticket, DIGITS + 1, 2 * DIGITS)
  return string.match(ms, '^0*(%d+)$') .. '-' .. string.match(sequence, '^0*(%d+)$')
end

local function is_newer_version(version)
  return (tonumber(version) or STORED_VERSION) > STORED_VERSION
end

-- A request's state holds the envelope fields that `index_entry` copies, and these:
--   status           waiting, running or finished; a finished request also has `outcome` and `digest`
--   worker, token    the lease's holder and its fencing token; releasing the lease clears the token
--   commit           the number of the latest stored commit under this lease
--   verdict, reason  the code and message of a terminal error, with which the request must end without running
--   width            how many sequences the request runs at once, and so how many slots its claim takes
--   lapses           how many workers were lost with the request; `lapses_alone` counts those in quarantine
--   suspicion        the weighted sum of those losses, which decides on quarantine
--   loss:<token>     the weight of the loss of that token's worker; `uncounted` names one that is not in the sum yet
--   tokens, account  what fair share has charged for the request, and while it runs the account that pays
--   at_home          1 if the request runs on the worker that should have its prefix cached
-- Returns nil if someone removed or replaced the state, and nil and true if a newer worker wrote it.
local function read_state(ticket)
  local flat = redis.pcall('HGETALL', STATE_PREFIX .. id_of(ticket))
  if failed(flat) then return nil end
  local state = to_map(flat)
  if is_newer_version(state.v) then return nil, true end
  return state.ticket == ticket and state or nil
end

local function write_state(state, ...)
  local changes = { ... }
  for i = 1, #changes, 2 do
    state[changes[i]] = changes[i + 1]
  end
  redis.call('HSET', STATE_PREFIX .. id_of(state.ticket), ...)
end

-- A progress delta is a msgpack map. Its first key is `v`, and `input_rules`, if present, is its last.
-- A damaged delta is not newer, and is left for the engine to report.
local function is_newer_delta(delta)
  local marker = string.byte(string.match(string.sub(delta, 1, 6), '\161v(.)') or '\0')
  local is_small_integer, is_longer_integer = marker < 0x80, marker >= 0xcc and marker <= 0xcf
  local version = is_small_integer and marker or is_longer_integer and 0x80 or 0
  local input_rules = string.byte(string.match(string.sub(delta, -13), '^\171input_rules(.)') or '\0')
  return version > policy.progress_version or input_rules > policy.input_rules
end

local function needs_newer_worker(state)
  if tonumber(state.entry_version or 1) > policy.wire_version then return true end
  for _, position in ipairs({ -1, 0 }) do
    local delta = redis.pcall('LINDEX', PROGRESS_PREFIX .. id_of(state.ticket), position)
    if type(delta) ~= 'string' then return false end
    if is_newer_delta(delta) then return true end
  end
  return false
end

local function reject(entry)
  redis.call('ZADD', REJECTED, 0, cjson.encode(entry))
end

-- The token of a worker that holds a subscription is its instance, a dot and a random part. Any other token is
-- only random, and so its worker is judged by its leases alone.
local function holder_of(token)
  return type(token) == 'string' and string.match(token, '^(%x+)%.') or nil
end

local presences = {}

local function is_present(instance)
  if presences[instance] == nil then
    presences[instance] = redis.pcall('PUBSUB', 'SHARDCHANNELS', PRESENCE_PREFIX .. instance)[1] ~= nil
  end
  return presences[instance]
end

-- Returns the error code of a request that is cancelled or past its deadline.
local function abort_code(id, deadline)
  if redis.call('EXISTS', CANCEL_PREFIX .. id) == 1 then return 'cancelled' end
  if deadline and tonumber(deadline) <= now then return 'deadline_exceeded' end
end

local function notify(name, id, status)
  local key = DONE_PREFIX .. name
  if not failed(redis.pcall('XADD', key, '*', 'id', id, 'status', status)) then
    redis.call('EXPIRE', key, policy.done_ttl_seconds)
  end
end

-- In every script, `blobs` is the numbers of a request's blobs, separated by spaces.
local function blob_keys(id, blobs)
  local keys = {}
  for number in string.gmatch(blobs or '', '%d+') do
    table.insert(keys, BLOB_PREFIX .. id .. ':' .. number)
  end
  return keys
end

local function delete_blobs(id, blobs)
  for _, key in ipairs(blob_keys(id, blobs)) do
    redis.call('UNLINK', key)
  end
end

local function expire_blobs(id, blobs, seconds)
  for _, key in ipairs(blob_keys(id, blobs)) do
    redis.call('EXPIRE', key, digits(seconds))
  end
end

---- Dead letters. Their payloads and blobs together stay within `policy.dead_bytes`.

-- Small payloads are bounded by the stream's length alone, so a flood of them causes no scans.
local SMALL_PAYLOADS_BYTES = policy.dead_bytes / 8
local SMALL_PAYLOAD_BYTES = SMALL_PAYLOADS_BYTES / policy.dead_length

local has_new_large_payload = false

local function length_of(key)
  local length = redis.pcall('STRLEN', key)
  return failed(length) and 0 or length
end

local function kept_bytes(dead_id, id, blobs)
  local bytes = length_of(DEAD_PAYLOAD_PREFIX .. dead_id)
  if bytes == 0 then return 0 end
  for _, key in ipairs(blob_keys(id, blobs)) do
    bytes = bytes + length_of(key)
  end
  return bytes
end

-- A blob that outlives a dead letter's TTL belongs to a later request with the same id, so it stays.
local function drop_payload(entry)
  if redis.call('UNLINK', DEAD_PAYLOAD_PREFIX .. entry[1]) == 0 then return end
  local fields = to_map(entry[2])
  for _, key in ipairs(blob_keys(fields.id, fields.blobs)) do
    if redis.call('PTTL', key) <= policy.dead_ttl_seconds * 1000 then redis.call('UNLINK', key) end
  end
end

-- An empty payload means that the entry was too large to keep, or had vanished.
local function dead_letter(entry_id, id, reason, excerpt, payload, blobs)
  local added = redis.pcall('XADD', DEAD, '*', 'v', STORED_VERSION, 'id', id, 'entry', entry_id, 'reason', reason,
    'excerpt', excerpt, 'blobs', blobs)
  if failed(added) or payload == '' then
    delete_blobs(id, blobs)
  else
    redis.call('SET', DEAD_PAYLOAD_PREFIX .. added, payload, 'EX', policy.dead_ttl_seconds)
    expire_blobs(id, blobs, policy.dead_ttl_seconds)
    has_new_large_payload = has_new_large_payload or kept_bytes(added, id, blobs) > SMALL_PAYLOAD_BYTES
  end
  if not failed(added) and redis.call('XLEN', DEAD) > policy.dead_length then
    local oldest = redis.call('XRANGE', DEAD, '-', '+', 'COUNT', 1)[1]
    redis.call('XDEL', DEAD, oldest[1])
    drop_payload(oldest)
  end
end

-- A script that calls `dead_letter` ends with this. The largest payloads go first, so that one producer's large
-- failures do not push out everyone's small ones. Among equals the oldest goes.
local function trim_dead_payloads()
  if not has_new_large_payload then return end
  local large = {}
  for position, entry in ipairs(redis.call('XRANGE', DEAD, '-', '+')) do
    local fields = to_map(entry[2])
    local bytes = kept_bytes(entry[1], fields.id, fields.blobs)
    if bytes > SMALL_PAYLOAD_BYTES then table.insert(large, { entry = entry, bytes = bytes, position = position }) end
  end
  table.sort(large, function(a, b) return a.bytes < b.bytes or a.bytes == b.bytes and a.position > b.position end)
  local budget = policy.dead_bytes - SMALL_PAYLOADS_BYTES
  for _, payload in ipairs(large) do
    budget = budget - payload.bytes
    if budget < 0 then drop_payload(payload.entry) end
  end
end
