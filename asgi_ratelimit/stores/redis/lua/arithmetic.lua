-- The files of this folder are joined into one script. Each algorithm decides exactly as its
-- namesake in core/ does. Numbers are doubles, which hold integers up to 2^53.

local floor, max, min = math.floor, math.max, math.min
local NEVER = 9007199254740991
local LONGEST_WAIT = 3153600000000000
local SECOND = 1000000
local ANY_TICKET = 1
-- The first byte of every stored value. A value with another is read as a fresh budget.
local FORMAT = 1

-- The quotient and remainder of (a * b + c) / d, exact even where a * b is not.
local function divide(a, b, c, d)
  local quotient, rest = 0, a * b
  if rest >= 2 ^ 52 then
    local whole = floor(a / d)
    local part, bit, left = a - whole * d, 2 ^ 53, b
    rest = 0
    while bit >= 1 do
      quotient, rest = quotient * 2, rest * 2
      if left >= bit then left, rest = left - bit, rest + part end
      while rest >= d do quotient, rest = quotient + 1, rest - d end
      bit = bit / 2
    end
    quotient = quotient + whole * b
  end
  local more = floor((rest + c) / d)
  return quotient + more, rest + c - more * d
end
