-- Placed before commit.lua and settle_stray.lua. Adds entries to the dead stream, and keeps their payloads and
-- blobs within `policy.dead_bytes`.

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

-- A blob with a longer life than a dead one belongs to a later request with the same id.
local function drop_payload(entry)
  if redis.call('UNLINK', DEAD_PAYLOAD_PREFIX .. entry[1]) == 0 then return end
  local fields = to_map(entry[2])
  for _, key in ipairs(blob_keys(fields.id, fields.blobs)) do
    if redis.call('PTTL', key) <= policy.dead_ttl_seconds * 1000 then redis.call('UNLINK', key) end
  end
end

-- An empty payload means that the entry was too large to keep, or had vanished.
local function bury(entry_id, id, reason, excerpt, payload, blobs)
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

-- A script that buries ends with this. The largest payloads go first, so that one producer's large failures
-- do not push out everyone's small ones. Among equals the oldest goes.
local function trim_dead_payloads()
  if not has_new_large_payload then return end
  local large = {}
  for position, entry in ipairs(redis.call('XRANGE', DEAD, '-', '+')) do
    local fields = to_map(entry[2])
    local bytes = kept_bytes(entry[1], fields.id, fields.blobs)
    if bytes > SMALL_PAYLOAD_BYTES then table.insert(large, { entry = entry, bytes = bytes, position = position }) end
  end
  table.sort(large, function(a, b) return a.bytes < b.bytes or a.bytes == b.bytes and a.position > b.position end)
  local room = policy.dead_bytes - SMALL_PAYLOADS_BYTES
  for _, payload in ipairs(large) do
    room = room - payload.bytes
    if room < 0 then drop_payload(payload.entry) end
  end
end
