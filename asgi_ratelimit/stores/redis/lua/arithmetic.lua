-- The files of this folder are joined into one script. Each algorithm decides exactly as its
-- namesake in core/ does.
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
local ANY_TICKET = 1
-- The first byte of every stored value.
local FORMAT = 1

-- The quotient and remainder of (a * b + c) / d, exact even where a * b is not.
local function divide(a, b, c, d)
  local quotient, rest = 0.0, (a + 0.0) * b
  if rest >= 2 ^ 52 then
    -- Long multiplication by the bits of b, keeping the remainder below d.
    local whole = floor(a / d) + 0.0
    local part, bit, left = a - whole * d, 2 ^ 53, b
    rest = 0
    while bit >= 1 do
      quotient, rest = quotient * 2, rest * 2
      if rest >= d then quotient, rest = quotient + 1, rest - d end
      if left >= bit then left, rest = left - bit, rest + part end
      if rest >= d then quotient, rest = quotient + 1, rest - d end
      bit = bit / 2
    end
    quotient = quotient + whole * b
  end
  local more = (rest + c) / d
  more = more - more % 1
  return quotient + more, rest + c - more * d
end
