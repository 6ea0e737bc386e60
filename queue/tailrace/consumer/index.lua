-- Placed before claim.lua. Moves new entries of the request stream into the sorted index.
--
-- Only what orders or routes a request is read here, and leniently: the worker that claims it refuses a
-- malformed field with a proper message. Every worker reads as the same consumer and with NOACK, so the
-- group has no pending entries to strand and no dead consumers to remove.
local GROUP, CONSUMER = 'workers', 'index'
local SLICE_ENTRIES, SLICE_BYTES = 256, 1024 * 1024

local function valid_name(text)
  if text and #text <= 128 and string.find(text, '^[A-Za-z0-9._:-]+$') then return text end
end

local function whole_number(text, lowest, limit)
  local number = text and #text <= 17 and string.find(text, '^-?%d+$') and tonumber(text)
  if number and number >= lowest and number < limit then return text end
end

local function add_stray(stray)
  redis.call('ZADD', STRAYS, 0, cjson.encode(stray))
end

-- Returns the entry's size in bytes.
local function index_entry(entry_id, flat)
  local size, fields, blob_numbers = 0, {}, {}
  for i = 1, #flat, 2 do
    size = size + #flat[i] + #flat[i + 1]
    fields[flat[i]] = flat[i + 1]
    local number = #flat[i] <= #'aux999999999_ref' and string.match(flat[i], '^aux([1-9]%d*)_ref$')
    if number and #blob_numbers < policy.max_fields then table.insert(blob_numbers, number) end
  end
  local blobs = table.concat(blob_numbers, ' ')
  local excess
  if size > policy.max_entry_bytes then
    excess = string.format('the entry has %d bytes; the limit is %d', size, policy.max_entry_bytes)
  elseif #flat / 2 > policy.max_fields then
    excess = string.format('the entry has %d fields; the limit is %d', #flat / 2, policy.max_fields)
  end
  -- Reading an oversized entry stalls Redis, so that must never happen a second time.
  if excess then redis.call('XDEL', REQUESTS, entry_id) end

  local id, notify_name = valid_name(fields.id or entry_id), valid_name(fields.notify)
  local stray = { entry_id = entry_id, id = id, notify = notify_name, excess = excess, blobs = blobs }
  if not id then
    stray.reason = 'the id is not 1 to 128 characters of A-Z a-z 0-9 . _ : -'
    add_stray(stray)
    return size
  end

  local ticket, state_key = ticket_of(entry_id, id), STATE_PREFIX .. id
  local first = redis.pcall('HMGET', state_key, 'ticket', 'outcome')
  if failed(first) then
    stray.reason = 'the key ' .. state_key .. ' is not a hash'
    add_stray(stray)
  elseif not first[1] then
    local state = { ticket = ticket }
    local priority = whole_number(fields.priority, -2 ^ 31, 2 ^ 31) or 0
    local deadline = whole_number(fields.deadline, 0, 2 ^ 53)
    local result_ttl = whole_number(fields.result_ttl, 1, 2 ^ 31)
    write_state(state, 'v', STORED_VERSION, 'status', 'waiting', 'worker', '', 'attempts', 0,
      'ticket', ticket, 'priority', priority, 'size', size, 'blobs', blobs)
    expire_blobs(id, blobs, policy.until_ended_seconds)
    local version = whole_number(fields.v, 2, 2 ^ 31)
    if version then write_state(state, 'entry_version', version) end
    if deadline then write_state(state, 'deadline', deadline) end
    if result_ttl then write_state(state, 'result_ttl', result_ttl) end
    if fields.tenant and #fields.tenant <= 256 then write_state(state, 'tenant', fields.tenant) end
    if fields.affinity and #fields.affinity <= 256 then write_state(state, 'affinity', short_hash(fields.affinity)) end
    if fields.json then write_state(state, 'json', 1) end
    if notify_name then write_state(state, 'notify:' .. notify_name, 1) end
    if excess then write_state(state, 'verdict', 'too_large', 'reason', excess, 'digest', excess) end
    enter_line(state)
  elseif first[1] ~= ticket then -- the same ticket comes again only if someone reset the group
    stray.outcome = first[2] or nil
    add_stray(stray)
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

-- Returns whether the index has caught up with the stream, and the last ID in it.
local function index_slice()
  local bytes, last_id = 0, nil
  for _ = 1, SLICE_ENTRIES do
    local entry = read_next_entry()
    if not entry then return true, last_id or last_indexed_id() end
    last_id = entry[1]
    bytes = bytes + index_entry(entry[1], entry[2])
    if bytes >= SLICE_BYTES then break end
  end
  return false, last_id
end
