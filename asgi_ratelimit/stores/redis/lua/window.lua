-- sliding_window. common.lua reads its stored value. In memory, `log` is the items that are still
-- in the window, and `last` the time of the newest.

local function window()
  local SIZE = ITEM_SIZE

  local function load(w, value)
    w.log, w.total, w.last = '', 0, -NEVER
    if not value then return end
    -- A charge that fits, or is one unit short, needs only the ends of the log.
    local room = op == 'charge' and w.capacity + 1 - max(w.amount, 1) or -1
    local first, sum, last, _, step_back = read_window(value, w.period, room)
    if not first then return end
    local log = value:sub(first)
    if step_back > 0 then
      local shifted = {}
      for position = 1, #log, SIZE do
        local at, amount = struct.unpack('<dd', log, position)
        shifted[#shifted + 1] = struct.pack('<dd', at - step_back, amount)
      end
      log = table.concat(shifted)
    end
    w.log, w.total, w.last, w.stepped_back = log, sum, last, step_back > 0
  end

  local function dump(w)
    return struct.pack('<Bdd', FORMAT, now, w.total) .. w.log
  end

  local function wait(w, amount)
    local start = w.last > now and w.last or now
    local excess, position = w.total + amount - w.capacity, 1
    while excess > 0 and position < #w.log do
      local at, freed = struct.unpack('<dd', w.log, position)
      excess, position = excess - freed, position + SIZE
      if excess <= 0 then start = max(start, at + w.period) end
    end
    return start - now
  end

  local function figures(w)
    if #w.log == 0 then return w.capacity, 0 end
    return w.last > now and 0 or max(0, w.capacity - w.total), w.last + w.period - now
  end

  local function take(w, amount, delay)
    local at, log = now + delay, w.log
    if amount == 0 then return at end
    w.total = w.total + amount
    if share_an_item(w.last, at, w.period, w.capacity) then
      local _, last_amount = struct.unpack('<dd', log, #log - SIZE + 1)
      log, amount = log:sub(1, -SIZE - 1), amount + last_amount
    elseif #log >= MOST_ITEMS * SIZE then
      local _, oldest, second_at, second = struct.unpack('<dddd', log)
      log = struct.pack('<dd', second_at, oldest + second) .. log:sub(2 * SIZE + 1)
    end
    w.log, w.last = log .. struct.pack('<dd', at, amount), at
    return at
  end

  local function amendments()
    local A = {}

    local function item(w, offset)
      return struct.unpack('<dd', w.log, offset + 1)
    end

    local function overspend(w, amount)
      local start = max(now, w.last)
      local used = w.total
      for offset = 0, #w.log - SIZE, SIZE do
        local at, held = item(w, offset)
        if at > start - w.period then break end
        used = used - held
      end
      local fits = min(amount, max(0, w.capacity - used))
      take(w, fits, start - now)
      if fits == amount then return end
      local full_windows, rest = divide(amount - fits - 1, 1, 0, w.capacity)
      local due = w.last + (full_windows + 1) * w.period
      if full_windows == 0 then due = now + wait(w, rest + 1) end
      take(w, rest + 1, max(start, min(due, now + LONGEST_WAIT)) - now)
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
      w.last = #w.log > 0 and item(w, #w.log - SIZE) or -NEVER
    end

    function A.adjust(w, amount, ticket)
      if amount > 0 and w.capacity > 0 then
        overspend(w, amount)
      elseif amount < 0 and #w.log > 0 and ticket + w.period > now then
        refund(w, -amount, ticket)
      end
      return true
    end

    function A.cancel(w, amount, ticket)
      return A.adjust(w, -amount, ticket)
    end

    function A.raise(w, remaining, reset_after)
      local newest = max(w.last, now + reset_after - w.period)
      local missing = w.capacity - remaining - w.total
      if missing <= 0 and newest > max(w.last, now) + SECOND then missing = 1 end
      take(w, max(missing, 0), newest - now)
      return missing > 0
    end

    return A
  end

  return {
    load = load, dump = dump, wait = wait, figures = figures, take = take, amendments = amendments,
  }
end
