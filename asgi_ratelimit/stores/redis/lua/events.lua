-- The log of recent events; stores/shared.py has the format. ARGV is one of:
--   'publish', the events, the most bytes to keep, and the key's lifetime in milliseconds
--   'from', the start of the event to read from
-- The reply is the events that were read, as text.

local log = redis.pcall('GET', KEYS[1])
if type(log) == 'table' and not log.err:find('WRONGTYPE') then return log end
if type(log) ~= 'string' then log = '' end

if ARGV[1] == 'publish' then
  log = log .. ARGV[2]
  local start = log:find('\n', math.max(1, #log - tonumber(ARGV[3]) + 1), true)
  redis.call('SET', KEYS[1], log:sub(start), 'PX', ARGV[4])
  return ''
end

-- Most readers have seen the newest event, so look for that first, from the end.
local newest = #log
while newest > 1 and log:byte(newest) ~= 10 do newest = newest - 1 end
return log:sub(log:find(ARGV[2], newest, true) or log:find(ARGV[2], 1, true) or newest)
