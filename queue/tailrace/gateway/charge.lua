#!lua
-- Adds to what a key has used of its rates. Use drains away evenly, at a whole limit in each minute.
-- @key RATES                     JSON: `at` in Unix milliseconds, and the `requests` and `tokens` in use then
-- @arg request_limit: number     0 is no limit
-- @arg token_limit: number
-- @arg requests: number
-- @arg tokens: number            below 0 for a refund
-- @arg is_settlement: boolean    a settlement is never refused, and may leave the key in debt
-- Returns the milliseconds until the charge would fit, which are 0 if it was made, and the use of both rates.

local MINUTE_MS = 60000
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local stored = redis.call('GET', RATES)
local use = stored and cjson.decode(stored) or { at = now, requests = 0, tokens = 0 }
local limits, charges = { requests = request_limit, tokens = token_limit }, { requests = requests, tokens = tokens }

local wait_ms, lifetime_ms = 0, 1
for name, limit in pairs(limits) do
  use[name] = math.max(0, use[name] - math.max(0, now - use.at) * limit / MINUTE_MS)
  if limit > 0 and not is_settlement then
    wait_ms = math.max(wait_ms, (use[name] + charges[name] - limit) * MINUTE_MS / limit)
  end
end
if wait_ms == 0 then
  for name, limit in pairs(limits) do
    use[name] = limit > 0 and math.max(0, use[name] + charges[name]) or 0
    lifetime_ms = math.max(lifetime_ms, use[name] * MINUTE_MS / math.max(1, limit))
  end
  use.at = now
  redis.call('SET', RATES, cjson.encode(use), 'PX', string.format('%d', math.ceil(lifetime_ms)))
end
return { math.ceil(wait_ms), math.ceil(use.requests), math.ceil(use.tokens) }
