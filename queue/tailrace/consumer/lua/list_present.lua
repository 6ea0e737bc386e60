#!lua flags=no-writes
-- Lists the workers that hold their subscription; see presence.py.
-- @key PRESENCE_PREFIX  not a key but a shard channel for each worker's instance
-- @key JOINS            shard channel on which a worker says that it is subscribing
-- Returns their instances.

-- Asking first keeps refusals out of the ACL log of a server that grants only what leases need.
if not (redis.acl_check_cmd('PUBSUB', 'SHARDCHANNELS') and redis.acl_check_cmd('SPUBLISH', JOINS, '')
    and redis.acl_check_cmd('SSUBSCRIBE', JOINS, PRESENCE_PREFIX)) then
  return redis.error_reply('ERR the ACL must also allow +ssubscribe +spublish +pubsub|shardchannels &' ..
    string.match(JOINS, '^.*}:') .. '*')
end

local instances = redis.call('PUBSUB', 'SHARDCHANNELS', PRESENCE_PREFIX .. '*')
for i, channel in ipairs(instances) do
  instances[i] = string.sub(channel, #PRESENCE_PREFIX + 1)
end
return instances
