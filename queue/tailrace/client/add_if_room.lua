#!lua
-- Adds all of some entries or none, so that clients that race for the same room cannot all take it.
-- @key REQUESTS
-- @arg limit: number  of the stream's length, or 0 for none
-- @arg count: number
-- @arg entries: list  for each entry, the number of its field names and values, and then those
-- Returns the new stream IDs, or nothing if the entries do not fit.

local added, at = {}, 1
if limit > 0 and redis.call('XLEN', REQUESTS) + count > limit then return added end
for number = 1, count do
  local last = at + entries[at]
  added[number] = redis.call('XADD', REQUESTS, '*', unpack(entries, at + 1, last))
  at = last + 1
end
return added
