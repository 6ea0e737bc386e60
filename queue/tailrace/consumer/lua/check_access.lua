#!lua flags=no-writes
-- Finds what the caller's ACL lacks, so that no script is later refused between two of its writes.
-- @key REQUESTS
-- Returns the commands that may not be run.

local KEY = REQUESTS -- Any key of the queue would do.
local needed = {
  { 'TIME' }, { 'INFO' }, { 'TYPE', KEY }, { 'EXISTS', KEY }, { 'DEL', KEY }, { 'UNLINK', KEY },
  { 'EXPIRE', KEY, 1 }, { 'PEXPIRE', KEY, 1 }, { 'PEXPIREAT', KEY, 1 }, { 'PTTL', KEY },
  { 'SET', KEY, 1 }, { 'GET', KEY }, { 'STRLEN', KEY }, { 'GETRANGE', KEY, 0, 1 },
  { 'HSET', KEY, 1, 1 }, { 'HGET', KEY, 1 }, { 'HMGET', KEY, 1 }, { 'HGETALL', KEY }, { 'HDEL', KEY, 1 },
  { 'RPUSH', KEY, 1 }, { 'LLEN', KEY }, { 'LINDEX', KEY, 0 }, { 'LRANGE', KEY, 0, 1 },
  { 'ZADD', KEY, 1, 1 }, { 'ZREM', KEY, 1 }, { 'ZCARD', KEY }, { 'ZRANGE', KEY, 0, 1 },
  { 'ZRANGEBYSCORE', KEY, 0, 1 }, { 'ZCOUNT', KEY, 0, 1 },
  { 'XADD', KEY, '*', 1, 1 }, { 'XDEL', KEY, 1 }, { 'XLEN', KEY }, { 'XRANGE', KEY, 0, 1 },
  { 'XREVRANGE', KEY, 1, 0 }, { 'XREAD', 'STREAMS', KEY, 0 }, { 'XREADGROUP', 'GROUP', 1, 1, 'STREAMS', KEY, 0 },
  { 'XGROUP', 'CREATE', KEY, 1, 0 }, { 'XINFO', 'GROUPS', KEY },
}

local refused = {}
for _, command in ipairs(needed) do
  if not redis.acl_check_cmd(unpack(command)) then table.insert(refused, command[1]) end
end
return refused
