-- sliding_window. Stored: format, written at, the sum of the amounts, then (time, amount) items.

local function window(budget, value, now)
  local period, capacity = budget.period, budget.capacity
  local log, total = '', 0

  local function item(offset)
    return struct.unpack('<dd', log, offset + 1)
  end

  local function last_time()
    return #log > 0 and item(#log - 16) or -NEVER
  end

  -- The offset of the first item after `start`, and the sum from there on.
  local function since(start)
    local offset, sum = 0, total
    while offset < #log do
      local at, amount = item(offset)
      if at > start then break end
      offset, sum = offset + 16, sum - amount
    end
    return offset, sum
  end

  if value and #value % 16 == 1 and #value > 17 then
    local _, written_at
    _, written_at, total = struct.unpack('<Bdd', value)
    log = value:sub(18)
    if now < written_at then
      budget.stepped_back = true
      local shifted = {}
      for offset = 0, #log - 16, 16 do
        local at, amount = item(offset)
        shifted[#shifted + 1] = struct.pack('<dd', at - written_at + now, amount)
      end
      log = table.concat(shifted)
    end
    local offset
    offset, total = since(now - period)
    if offset > 0 then log = log:sub(offset + 1) end
  end

  local function turn_for(amount)
    local turn, excess, offset = max(now, last_time()), total + amount - capacity, 0
    while excess > 0 and offset < #log do
      local at, freed = item(offset)
      excess, offset = excess - freed, offset + 16
      if excess <= 0 then return max(turn, at + period) end
    end
    return turn
  end

  local function append(at, amount)
    if amount == 0 then return end
    total = total + amount
    if #log > 0 then
      local grain = capacity > 128 and floor(period / 100) or 1
      local last, last_amount = item(#log - 16)
      if floor(last / grain) == floor(at / grain) then
        log = log:sub(1, -17) .. struct.pack('<dd', at, last_amount + amount)
        return
      end
    end
    if #log >= 240 * 16 then
      local _, oldest = item(0)
      local second_at, second = item(16)
      log = struct.pack('<dd', second_at, oldest + second) .. log:sub(33)
    end
    log = log .. struct.pack('<dd', at, amount)
  end

  return function(op, amount, detail)
    if op == 'wait' then
      return turn_for(amount) - now
    elseif op == 'figures' then
      if #log == 0 then return capacity, 0 end
      local last = last_time()
      return last > now and 0 or max(0, capacity - total), last + period - now
    elseif op == 'value' then
      return struct.pack('<Bdd', FORMAT, now, total) .. log
    elseif op == 'take' then
      append(now + detail, amount)
      return now + detail
    elseif op == 'raise' then
      local last = last_time()
      local newest, missing = max(last, now + detail - period), capacity - amount - total
      if missing <= 0 and newest > max(last, now) + 1000000 then missing = 1 end
      if missing <= 0 then return false end
      append(newest, missing)
      return true
    elseif op == 'cancel' then
      amount = -amount
    end

    if amount > 0 and capacity > 0 then
      local start = max(now, last_time())
      local _, used = since(start - period)
      local fits = min(amount, max(0, capacity - used))
      append(start, fits)
      if fits < amount then
        local full_windows, rest = divide(amount - fits - 1, 1, 0, capacity)
        local turn = last_time() + (full_windows + 1) * period
        if full_windows == 0 then turn = turn_for(rest + 1) end
        append(max(start, min(turn, now + LONGEST_WAIT)), rest + 1)
      end
    elseif amount < 0 and #log > 0 and detail + period > now then
      local offset = #log - 16
      while offset > 0 and item(offset - 16) >= detail do offset = offset - 16 end
      local at, held = item(offset)
      local kept = held + amount > 0 and struct.pack('<dd', at, held + amount) or ''
      log, total = log:sub(1, offset) .. kept .. log:sub(offset + 17), total - min(held, -amount)
    end
    return true
  end
end
