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
