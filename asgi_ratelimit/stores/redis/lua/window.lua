-- sliding_window. Stored: format, written at, the sum of the amounts, then (time, amount) items.

local function window(now)
  local W = {}
  local SIZE, EXACT_UP_TO, MOST_ITEMS = 16, 128, 240

  local function item(w, offset)
    return struct.unpack('<dd', w.log, offset + 1)
  end

  local function last_time(w)
    return #w.log > 0 and item(w, #w.log - SIZE) or -NEVER
  end

  -- The offset of the first item after `start`, and the sum from there on.
  local function since(w, start)
    local offset, sum = 0, w.total
    while offset < #w.log do
      local at, amount = item(w, offset)
      if at > start then break end
      offset, sum = offset + SIZE, sum - amount
    end
    return offset, sum
  end

  local function append(w, at, amount)
    if amount == 0 then return end
    w.total = w.total + amount
    local grain = w.capacity > EXACT_UP_TO and floor(w.period / 100) or 1
    if floor(last_time(w) / grain) == floor(at / grain) then
      local _, last_amount = item(w, #w.log - SIZE)
      w.log, amount = w.log:sub(1, -SIZE - 1), amount + last_amount
    elseif #w.log >= MOST_ITEMS * SIZE then
      local _, oldest = item(w, 0)
      local second_at, second = item(w, SIZE)
      w.log = struct.pack('<dd', second_at, oldest + second) .. w.log:sub(2 * SIZE + 1)
    end
    w.log = w.log .. struct.pack('<dd', at, amount)
  end

  function W.load(w, value)
    w.log, w.total = '', 0
    if not value or #value % SIZE ~= 1 or #value <= 17 then return end
    local _, written_at, total = struct.unpack('<Bdd', value)
    w.log, w.total, w.stepped_back = value:sub(18), total, now < written_at
    if w.stepped_back then
      local shifted = {}
      for offset = 0, #w.log - SIZE, SIZE do
        local at, amount = item(w, offset)
        shifted[#shifted + 1] = struct.pack('<dd', at - written_at + now, amount)
      end
      w.log = table.concat(shifted)
    end
    local offset, sum = since(w, now - w.period)
    if offset > 0 then w.log, w.total = w.log:sub(offset + 1), sum end
  end

  function W.dump(w)
    return struct.pack('<Bdd', FORMAT, now, w.total) .. w.log
  end

  function W.wait(w, amount)
    local turn, excess, offset = max(now, last_time(w)), w.total + amount - w.capacity, 0
    while excess > 0 and offset < #w.log do
      local at, freed = item(w, offset)
      excess, offset = excess - freed, offset + SIZE
      if excess <= 0 then turn = max(turn, at + w.period) end
    end
    return turn - now
  end

  function W.figures(w)
    if #w.log == 0 then return w.capacity, 0 end
    local last = last_time(w)
    return last > now and 0 or max(0, w.capacity - w.total), last + w.period - now
  end

  function W.take(w, amount, delay)
    append(w, now + delay, amount)
    return now + delay
  end

  local function overspend(w, amount)
    local start = max(now, last_time(w))
    local _, used = since(w, start - w.period)
    local fits = min(amount, max(0, w.capacity - used))
    append(w, start, fits)
    if fits == amount then return end
    local full_windows, rest = divide(amount - fits - 1, 1, 0, w.capacity)
    local turn = last_time(w) + (full_windows + 1) * w.period
    if full_windows == 0 then turn = now + W.wait(w, rest + 1) end
    append(w, max(start, min(turn, now + LONGEST_WAIT)), rest + 1)
  end

  local function refund(w, amount, ticket)
    local start = #w.log - SIZE
    while start > 0 and item(w, start - SIZE) >= ticket do start = start - SIZE end
    local stop, kept = start, ''
    while amount > 0 and stop < #w.log do
      local at, held = item(w, stop)
      kept = held > amount and struct.pack('<dd', at, held - amount) or ''
      w.total = w.total - min(held, amount)
      amount, stop = amount - held, stop + SIZE
    end
    w.log = w.log:sub(1, start) .. kept .. w.log:sub(stop + 1)
  end

  function W.adjust(w, amount, ticket)
    if amount > 0 and w.capacity > 0 then
      overspend(w, amount)
    elseif amount < 0 and #w.log > 0 and ticket + w.period > now then
      refund(w, -amount, ticket)
    end
    return true
  end

  function W.cancel(w, amount, ticket)
    return W.adjust(w, -amount, ticket)
  end

  function W.raise(w, remaining, reset_after)
    local last = last_time(w)
    local newest = max(last, now + reset_after - w.period)
    local missing = w.capacity - remaining - w.total
    if missing <= 0 and newest > max(last, now) + SECOND then missing = 1 end
    append(w, newest, max(missing, 0))
    return missing > 0
  end

  return W
end
