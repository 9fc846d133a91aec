-- script.py joins this file and others into the script for a step. Each algorithm decides exactly
-- as its namesake in core/algorithms/ does.
--
-- It runs on Lua 5.1 (Redis, Valkey), where every number is a double and exact up to 2^53, and on
-- Lua 5.4 (Dragonfly), whose integers wrap around. So a product that may be large must have a
-- float in it: the numbers from ARGV and from stored values all are.
--
-- An algorithm's `dump` returns the value to store and, if that is not until the budget is full,
-- how long to keep it.
--
-- A stored value that the script could not have written is read as a fresh budget.

local floor, max, min = math.floor, math.max, math.min
local NEVER = 9007199254740991
local LONGEST_WAIT = 3153600000000000
local SECOND = 1000000
local LEASE = 10 * SECOND
local ANY_TICKET = 1
-- The first byte of every stored value.
local FORMAT = 1

local time = redis.call('TIME')
local now = time[1] * SECOND + time[2]

-- A key's value, or false if it has none that is ours. Any other failure ends the script.
local function read(key)
  local value = redis.pcall('GET', key)
  if type(value) == 'string' then return value:byte() == FORMAT and value end
  if value and not value.err:find('WRONGTYPE') then redis.call('GET', key) end -- raises it
  return false
end

local function as_ttl(lifetime)
  return string.format('%d', floor(lifetime / 1000 + 2))
end

local function write(key, value, lifetime)
  redis.call('SET', key, value, 'PX', as_ttl(lifetime))
end

-- A sliding window's value is: format, written at, the sum of the amounts, and then the log of
-- (time, amount) items. It is read here, since usual.lua decides most charges without window.lua.
local LOG_START, ITEM_SIZE, MOST_ITEMS, EXACT_UP_TO = 18, 16, 240, 128

-- Returns the position of the first item that is still in the window, the sum from there on, the
-- newest item's time and amount, and how far the clock has stepped back. Returns nothing if the
-- value is corrupt or has no such item. If the sum is at most `room`, a charge needs only the two
-- ends of a long log, and the rest is not read.
local function read_window(value, period, room)
  local last = #value - ITEM_SIZE + 1
  local items = (last - LOG_START) / ITEM_SIZE + 1
  if items < 1 or items > MOST_ITEMS or items % 1 ~= 0 then return end
  local _, written_at, rest = struct.unpack('<Bdd', value)
  local is_valid = written_at >= 0 and written_at <= NEVER and rest <= NEVER
    and written_at % 1 + rest % 1 == 0
  if not is_valid then return end
  local step_back = written_at > now and written_at - now or 0
  local ends_only = rest <= room and items > 4 and items < MOST_ITEMS and step_back == 0
  local position, first, sum, has_skipped = LOG_START, LOG_START, rest, false
  local newest, newest_amount = written_at - LONGEST_WAIT, 0
  while position <= last do
    local at, amount = struct.unpack('<dd', value, position)
    is_valid = amount >= 1 and amount <= rest and at % 1 + amount % 1 == 0
      and at >= newest and at <= written_at + 2 * LONGEST_WAIT
    if not is_valid then return end
    newest, newest_amount, rest, position = at, amount, rest - amount, position + ITEM_SIZE
    if at + period <= now + step_back then
      first, sum = position, rest
    elseif ends_only and position < last then
      position, has_skipped = last, true
    end
  end
  if first <= last and (rest == 0 or has_skipped) then
    return first, sum, newest - step_back, newest_amount, step_back
  end
end

-- Whether charges at these two times go into one item of a window's log.
local function share_an_item(a, b, period, capacity)
  if capacity <= EXACT_UP_TO then return a == b end
  local grain = floor(period / 100)
  return floor(a / grain) == floor(b / grain)
end
