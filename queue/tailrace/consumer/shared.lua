-- Placed before claim.lua, commit.lua and settle_stray.lua, which all take these keys.
--
-- Scripts do not roll back, so a key that a request can name is first touched through pcall.
--
-- The keys that end in PREFIX never exist. They are the beginnings of per-request keys, and they make a
-- Cluster answer TRYAGAIN for as long as the slot migrates, before a script has written anything.
local REQUESTS = KEYS[1] -- stream
local WAITING = KEYS[2] -- sorted set: ticket by priority
local SUSPECTS = KEYS[3] -- sorted set: tickets that must run alone, by priority
local ENDING = KEYS[4] -- sorted set: tickets that have a verdict and need only their last entry
local LEASES = KEYS[5] -- sorted set: ticket by the moment its lease lapses
local DEADLINES = KEYS[6] -- sorted set: waiting ticket by deadline
local STRAYS = KEYS[7] -- sorted set: entries that will not run, as JSON, by when to offer them to a worker
local WAKE = KEYS[8] -- capped stream that idle workers wait on
local CANCELS = KEYS[9] -- stream
local DEAD = KEYS[10] -- capped stream
local STATE_PREFIX = KEYS[11] -- hash
local RESULTS_PREFIX = KEYS[12] -- stream
local PROGRESS_PREFIX = KEYS[13] -- list of opaque deltas
local CANCEL_PREFIX = KEYS[14]
local BLOB_PREFIX = KEYS[15]
local DONE_PREFIX = KEYS[16] -- stream
local DEAD_PAYLOAD_PREFIX = KEYS[17]
local USAGE = KEYS[18] -- stream
local WEIGHTS = KEYS[19] -- hash: tenant -> weight
local LINES = KEYS[20] -- sorted set in text order: WAITING again, by priority and tenant; see shares.lua
local OFFERS = KEYS[21] -- hash: worker's instance -> record; see offers.lua
local TURNS_PREFIX = KEYS[22] -- sorted set for each priority: waiting line by its turn
local SHARE_PREFIX = KEYS[23] -- record for each priority, and for each line
local HOME_PREFIX = KEYS[24] -- record for each affinity; see homes.lua
local HOMES_PREFIX = KEYS[25] -- sorted set for each worker: affinity by its last use
local DEFERRED = KEYS[26] -- sorted set in text order: tickets that wait for a newer worker; see deferred.lua

-- ARGV[1] is the caller's QueuePolicy as JSON, with its limits and the name of its `instance`.
local policy = cjson.decode(ARGV[1])

local STORED_VERSION = 1
local WAKE_LENGTH, WAKE_SECONDS = 16, 60

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function failed(reply)
  return type(reply) == 'table' and reply.err ~= nil
end

-- Redis 7.2.0 to 7.2.4 pass the number 100000000 to a command as 1e+8, which is no integer to it.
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

-- Stands for a producer's text in the name of a key or a member.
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

-- A ticket is an entry's stream ID, padded so that text order is arrival order, then the request's id.
-- tickets.py reads the same layout.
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

-- The state of the request that holds this ticket, or nil if someone removed or replaced it. If a newer worker
-- wrote it, the results are nil and true.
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

local function wake_workers()
  if not failed(redis.pcall('XADD', WAKE, 'MAXLEN', WAKE_LENGTH, '*', 'at', now)) then
    redis.call('EXPIRE', WAKE, WAKE_SECONDS)
  end
end

local function notify(name, id, status)
  local key = DONE_PREFIX .. name
  if not failed(redis.pcall('XADD', key, '*', 'id', id, 'status', status)) then
    redis.call('EXPIRE', key, policy.done_ttl_seconds)
  end
end

-- `numbers` are those of a request's blobs, separated by spaces.
local function blob_keys(id, numbers)
  local keys = {}
  for number in string.gmatch(numbers or '', '%d+') do
    table.insert(keys, BLOB_PREFIX .. id .. ':' .. number)
  end
  return keys
end

local function delete_blobs(id, numbers)
  for _, key in ipairs(blob_keys(id, numbers)) do
    redis.call('UNLINK', key)
  end
end

local function expire_blobs(id, numbers, seconds)
  for _, key in ipairs(blob_keys(id, numbers)) do
    redis.call('EXPIRE', key, digits(seconds))
  end
end
