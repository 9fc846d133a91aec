-- Rankings of callers, each a sorted set; stores/redis/shared.py has the format. The first key is
-- there only for a proxy to route by, and the others are the rankings. ARGV is one of:
--   'add', the highest rank to drop, the lifetime in milliseconds, and each ranking's additions as
--          lines of a count, a space and a name
--   'read'
-- The reply is, for each ranking that was read, its names and counts in turn.

local reply = {}
for i = 2, #KEYS do
  if ARGV[1] == 'read' then
    reply[i - 1] = redis.call('ZRANGE', KEYS[i], '0', '-1', 'WITHSCORES')
  elseif ARGV[i + 2] ~= '' then
    -- First on trial: a user without this right must not leave a set that grows.
    redis.call('ZREMRANGEBYRANK', KEYS[i], '0', ARGV[2])
    for count, name in ARGV[i + 2]:gmatch('(%S+) ([^\n]+)') do
      redis.call('ZINCRBY', KEYS[i], count, name)
    end
    redis.call('PEXPIRE', KEYS[i], ARGV[3])
    redis.call('ZREMRANGEBYRANK', KEYS[i], '0', ARGV[2])
  end
end
return reply
