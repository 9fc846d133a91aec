-- gcra, token_bucket and leaky_bucket. The level is `whole` units and `part` / period of one.
-- Stored: format, written at, full at, whole, part, count when written.

local function bucket(now)
  local B = {}

  function B.load(b, value)
    b.whole, b.part, b.drain, b.full_at = 0, 0, b.count, 0
    if not value or #value ~= 41 then return end
    local _, written_at, full_at, whole, part, old_count = struct.unpack('<Bddddd', value)
    if now >= full_at then return end
    local drain = max(b.count, old_count)
    b.stepped_back, b.full_at = now < written_at, full_at
    if now > written_at then
      local units, rest = divide(now - written_at, drain, 0, b.period)
      whole, part = whole - units, part - rest
      if part < 0 then whole, part = whole - 1, part + b.period end
    end
    if whole >= 0 and whole + part > 0 then b.whole, b.part, b.drain = whole, part, drain end
  end

  function B.dump(b, reset_after)
    return struct.pack('<Bddddd', FORMAT, now, now + reset_after, b.whole, b.part, b.count)
  end

  function B.wait(b, amount)
    local excess = b.whole + amount - b.capacity
    if excess < 0 or excess + b.part == 0 then return 0 end
    return (divide(excess, b.period, b.part + b.drain - 1, b.drain))
  end

  function B.figures(b)
    return max(0, b.capacity - b.whole - min(b.part, 1)), B.wait(b, b.capacity)
  end

  local function above(b, units, rest)
    return b.whole > units or (b.whole == units and b.part > rest)
  end

  local function set_level(b, whole, part)
    if whole < 0 then whole, part = 0, 0 elseif whole >= 1e15 then whole, part = 1e15, 0 end
    b.whole, b.part, b.drain = whole, part, b.count
    local units, rest = divide(LONGEST_WAIT, b.count, 0, b.period)
    if above(b, units, rest) then b.whole, b.part = units, rest end
    return true
  end

  function B.take(b, amount, delay)
    if delay > 0 then
      local units, rest = divide(delay, b.count, 0, b.period)
      if above(b, units, rest) then units, rest = b.whole, b.part end
      set_level(b, units, rest)
    end
    b.whole, b.drain = b.whole + amount, b.count
    return delay > 0 and now + B.wait(b, b.capacity) or ANY_TICKET
  end

  function B.adjust(b, amount)
    return set_level(b, b.whole + amount, b.part)
  end

  function B.cancel(b, amount, ticket)
    return (ticket == ANY_TICKET or b.full_at <= ticket) and B.adjust(b, -amount)
  end

  function B.raise(b, remaining, reset_after)
    local spent = b.capacity - remaining
    local units, rest = divide(max(reset_after - 1, 0), b.count, min(reset_after, 1), b.period)
    if units < spent - 1 or (units == spent - 1 and rest == 0) then units, rest = spent - 1, 1 end
    if remaining > 0 and units >= spent then units, rest = spent, 0 end
    return not above(b, units, rest - 1) and set_level(b, units, rest)
  end

  return B
end
