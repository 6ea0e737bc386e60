#!lua flags=allow-oom
-- Makes the blobs of a request that has just been added last until it ends, even if no worker is up.
local STATE = KEYS[1]
-- Then the keys of its blobs.
local seconds = ARGV[1]

-- A worker that has seen the id has set the blobs' expiry itself, and may have ended the request since.
if redis.call('EXISTS', STATE) == 1 then return end
for key = 2, #KEYS do
  redis.call('EXPIRE', KEYS[key], seconds)
end
