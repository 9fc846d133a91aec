-- gcra, token_bucket and leaky_bucket. The level is `whole` units and `part` / period of one.
-- Stored: format, written at, full at, whole, part, count when written.

local function bucket()
  local function load(b, value)
    b.whole, b.part, b.drain, b.full_at = 0, 0, b.count, 0
    if not value or #value ~= 41 then return end
    local _, written_at, full_at, whole, part, old_count = struct.unpack('<Bddddd', value)
    if now >= full_at then return end
    -- In a valid record the level drains exactly at full_at, but for rounding.
    local span, period = full_at - written_at, b.period
    local drift = (whole * period + part) / old_count - span
    local is_valid = drift > -4 and drift < 4 and span <= 2 * LONGEST_WAIT
      and written_at >= 0 and written_at <= NEVER and whole >= 0 and whole <= NEVER
      and part >= 0 and part < period and old_count >= 1 and old_count <= NEVER
      and written_at % 1 + whole % 1 + part % 1 + old_count % 1 == 0
    if not is_valid then return end
    local drain = old_count > b.count and old_count or b.count
    b.stepped_back, b.full_at = now < written_at, full_at
    if now > written_at then
      local units, rest = divide(now - written_at, drain, 0, period)
      whole, part = whole - units, part - rest
      if part < 0 then whole, part = whole - 1, part + period end
    end
    if whole >= 0 and whole + part > 0 then b.whole, b.part, b.drain = whole, part, drain end
  end

  local function dump(b, reset_after)
    return struct.pack('<Bddddd', FORMAT, now, now + reset_after, b.whole, b.part, b.count)
  end

  local function wait(b, amount)
    local excess = b.whole + amount - b.capacity
    if excess < 0 or excess + b.part == 0 then return 0 end
    return (divide(excess, b.period, b.part + b.drain - 1, b.drain))
  end

  local function figures(b)
    local remaining = b.capacity - b.whole - (b.part > 0 and 1 or 0)
    return remaining > 0 and remaining or 0, wait(b, b.capacity)
  end

  local function set_level(b, whole, part)
    if whole < 0 then whole, part = 0, 0 elseif whole >= 1e15 then whole, part = 1e15, 0 end
    local units, rest = divide(LONGEST_WAIT, b.count, 0, b.period)
    if whole > units or (whole == units and part > rest) then whole, part = units, rest end
    b.whole, b.part, b.drain = whole, part, b.count
    return true
  end

  local function take(b, amount, delay)
    if delay > 0 then
      local units, rest = divide(delay, b.count, 0, b.period)
      if b.whole > units or (b.whole == units and b.part > rest) then
        units, rest = b.whole, b.part
      end
      set_level(b, units, rest)
    end
    b.whole, b.drain = b.whole + amount, b.count
    return delay > 0 and now + wait(b, b.capacity) or ANY_TICKET
  end

  local function amendments()
    local A = {}

    function A.adjust(b, amount)
      return set_level(b, b.whole + amount, b.part)
    end

    function A.cancel(b, amount, ticket)
      return (ticket == ANY_TICKET or b.full_at <= ticket) and A.adjust(b, -amount)
    end

    function A.raise(b, remaining, reset_after)
      local spent = b.capacity - remaining
      local units, rest = divide(max(reset_after - 1, 0), b.count, min(reset_after, 1), b.period)
      if units < spent - 1 or (units == spent - 1 and rest == 0) then units, rest = spent - 1, 1 end
      if remaining > 0 and units >= spent then units, rest = spent, 0 end
      local is_lower = b.whole < units or (b.whole == units and b.part < rest)
      return is_lower and set_level(b, units, rest)
    end

    return A
  end

  return {
    load = load, dump = dump, wait = wait, figures = figures, take = take, amendments = amendments,
  }
end
