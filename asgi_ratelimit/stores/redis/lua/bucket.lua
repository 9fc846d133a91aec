-- gcra, token_bucket and leaky_bucket. The level is `whole` units and `part` / period of one.
-- Stored: format, written at, full at, whole, part, count when written.

local function bucket(budget, value, now)
  local count, period, capacity = budget.count, budget.period, budget.capacity
  local whole, part, drain, full_at = 0, 0, count, 0
  if value and #value == 41 then
    local _, written_at, old_count
    _, written_at, full_at, whole, part, old_count = struct.unpack('<Bddddd', value)
    budget.stepped_back = now < written_at
    drain = max(count, old_count)
    if now > written_at and now < full_at then
      local units, rest = divide(now - written_at, drain, 0, period)
      whole, part = whole - units, part - rest
      if part < 0 then whole, part = whole - 1, part + period end
    end
    if now >= full_at or whole < 0 or whole + part == 0 then whole, part, drain = 0, 0, count end
  end

  local function time_to_drain(units)
    if units < 0 or units + part == 0 then return 0 end
    return (divide(units, period, part + drain - 1, drain))
  end

  local function above(units, rest)
    return whole > units or (whole == units and part > rest)
  end

  local function cap_debt()
    local units, rest = divide(LONGEST_WAIT, count, 0, period)
    if above(units, rest) then whole, part = units, rest end
  end

  return function(op, amount, detail)
    if op == 'wait' then
      return time_to_drain(whole + amount - capacity)
    elseif op == 'figures' then
      return max(0, capacity - whole - min(part, 1)), time_to_drain(whole)
    elseif op == 'value' then
      return struct.pack('<Bddddd', FORMAT, now, now + amount, whole, part, count)
    elseif op == 'take' then
      drain = count
      if detail == 0 then
        whole = whole + amount
        return ANY_TICKET
      end
      local units, rest = divide(detail, count, 0, period)
      if not above(units, rest) then whole, part = units, rest end
      cap_debt()
      whole = whole + amount
      return now + time_to_drain(whole)
    elseif op == 'raise' then
      local spent = capacity - amount
      local units, rest = divide(max(detail - 1, 0), count, min(detail, 1), period)
      if units < spent - 1 or (units == spent - 1 and rest == 0) then units, rest = spent - 1, 1 end
      if amount > 0 and units >= spent then units, rest = spent, 0 end
      if above(units, rest - 1) then return false end
      whole, part = units, rest
    elseif op == 'cancel' then
      if detail ~= ANY_TICKET and full_at > detail then return false end
      whole = whole - amount
    else
      whole = whole + amount
    end
    drain = count
    if whole < 0 then whole, part = 0, 0 end
    if whole >= 1e15 then whole, part = 1e15, 0 end
    cap_debt()
    return true
  end
end
