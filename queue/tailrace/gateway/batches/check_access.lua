#!lua flags=no-writes
-- Returns the commands that a batch needs beyond a gateway's, and that the caller's ACL lacks.
-- @key REQUESTS

local KEY = REQUESTS -- Any key of the queue would do.
local needed = { { 'hset', KEY, 1, 1 }, { 'hdel', KEY, 1 }, { 'hkeys', KEY }, { 'xdel', KEY, 1 }, { 'xrevrange', KEY, 1, 0 } }

local refused = {}
for _, command in ipairs(needed) do
  if not redis.acl_check_cmd(unpack(command)) then table.insert(refused, '+' .. command[1]) end
end
return refused
