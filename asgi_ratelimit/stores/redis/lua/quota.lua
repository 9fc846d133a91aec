-- quota. Stored: format, starts at, ends at, schedule's id, used, granted, the number of alerted
-- shares, those shares, and the ids of grants.
--
-- Its argument ends with ' | ID B1 B2 B3 B4 SHARES': the schedule's id, four boundaries in a row
-- around the host's time, and the shares to alert at, each after a comma. The server's clock picks
-- the period. In a replay there follows ' | ' and the tally to restore, in the order of `report`
-- but with the shares after commas, and then the ids of grants, each after a semicolon.

local function quota(now)
  local FIXED, FIXED_SIZE = '<BdddddH', 43
  local WHOLE_SHARE, UNKNOWN_SCHEDULE, MOST_COUNTED, MOST_GRANT_IDS = 10000, 0, 1e15, 1000
  local DAY = 86400 * SECOND

  local function is_count(n, most)
    return n >= 0 and n <= most and n % 1 == 0
  end

  -- A key outlives its period for a clock that steps back, and for a grant that is sent again.
  local function kept_after_period(has_grant_ids)
    return has_grant_ids and 31 * DAY or DAY
  end

  local function read(q, value)
    q.starts_at, q.ends_at, q.alerted, q.grant_ids = 0, 0, {}, ''
    if not value or #value < FIXED_SIZE then return end
    local _, starts_at, ends_at, schedule_id, used, granted, alerts = struct.unpack(FIXED, value)
    local ids_at = FIXED_SIZE + 2 * alerts
    local is_valid = is_count(starts_at, NEVER) and is_count(ends_at - starts_at, LONGEST_WAIT)
      and ends_at <= now + LONGEST_WAIT and is_count(schedule_id, 2 ^ 32)
      and is_count(used, 2 * MOST_COUNTED) and is_count(granted, MOST_COUNTED)
      and is_count((#value - ids_at) / 8, MOST_GRANT_IDS)
    if not is_valid or now >= ends_at + kept_after_period(#value > ids_at) then return end
    q.starts_at, q.ends_at, q.schedule_id = starts_at, ends_at, schedule_id
    q.used, q.granted, q.grant_ids = used, granted, value:sub(ids_at + 1)
    for i = 1, alerts do q.alerted[i] = struct.unpack('<H', value, FIXED_SIZE + 2 * i - 1) end
  end

  -- The start and end of the period that holds `time`, and the id of the schedule that says so.
  local function period_at(q, time, id, b1, b2, b3, b4)
    if time >= b2 and time < b3 then return b2, b3, id end
    if time >= b3 and time < b4 then return b3, b4, id end
    if time >= b1 and time < b2 then return b1, b2, id end
    -- The host's clock is out by a whole period. Guess, until a better host moves the end.
    local known = time < b1 and b1 or b4
    local start = known + floor((time - known) / q.period) * q.period
    return start, start + q.period, UNKNOWN_SCHEDULE
  end

  local function load(q, value, words)
    local id, b1, b2, b3, b4, shares = words:match('| (%d+) (%S+) (%S+) (%S+) (%S+) ([,%d]*)')
    id, q.shares = id + 0.0, shares
    read(q, value)
    q.is_running = now < q.ends_at
    if not q.is_running or (id ~= q.schedule_id and id ~= UNKNOWN_SCHEDULE) then
      local start, ends_at, found_id =
        period_at(q, max(now, q.starts_at), id, b1 + 0.0, b2 + 0.0, b3 + 0.0, b4 + 0.0)
      if not q.is_running then
        q.starts_at, q.ends_at, q.schedule_id = max(start, q.ends_at), ends_at, found_id
        q.used, q.granted, q.alerted = 0, 0, {}
      elseif found_id ~= UNKNOWN_SCHEDULE then
        q.ends_at, q.schedule_id, q.has_moved = ends_at, found_id, true
      end
    end
    q.alerted_before = #q.alerted
  end

  local function dump(q, reset_after)
    local value =
      struct.pack(FIXED, FORMAT, q.starts_at, q.ends_at, q.schedule_id, q.used, q.granted, #q.alerted)
    for _, share in ipairs(q.alerted) do value = value .. struct.pack('<H', share) end
    return value .. q.grant_ids, reset_after + kept_after_period(q.grant_ids ~= '')
  end

  local function wait(q, amount)
    if q.used + amount <= q.capacity + q.granted then return 0 end
    return amount > q.capacity and NEVER or q.ends_at - now
  end

  local function figures(q)
    return max(0, q.capacity + q.granted - q.used), q.ends_at - now
  end

  local function note_alerted(q, share)
    for _, known in ipairs(q.alerted) do
      if known == share then return end
    end
    q.alerted[#q.alerted + 1] = share
  end

  local function take_alerts(q, is_refusal)
    for digits in q.shares:gmatch('%d+') do
      local share = tonumber(digits)
      local threshold = divide(q.capacity + q.granted, share, WHOLE_SHARE - 1, WHOLE_SHARE)
      if q.used >= max(threshold, 1) or (is_refusal and share == WHOLE_SHARE) then
        note_alerted(q, share)
      end
    end
  end

  local function take(q, amount)
    q.used = q.used + amount
    take_alerts(q)
    return max(now, q.starts_at)
  end

  local function refuse(q)
    if q.wait > q.detail then take_alerts(q, true) end
    return q.has_moved or #q.alerted > q.alerted_before
  end

  local function report(q, numbers)
    local fixed = {
      q.starts_at, q.ends_at, q.schedule_id, q.used, q.granted, q.alerted_before, #q.alerted,
    }
    for _, number in ipairs(fixed) do numbers[#numbers + 1] = number end
    for _, share in ipairs(q.alerted) do numbers[#numbers + 1] = share end
  end

  local function amendments()
    local A = {}

    local function add_grant_id(q, id)
      local packed = struct.pack('<d', id)
      for at = 1, #q.grant_ids, 8 do
        if q.grant_ids:sub(at, at + 7) == packed then return false end
      end
      q.grant_ids = (q.grant_ids .. packed):sub(-8 * MOST_GRANT_IDS)
      return true
    end

    function A.adjust(q, amount, ticket)
      if (ticket > 0 and ticket < q.starts_at) or (amount <= 0 and not q.is_running) then
        return false
      end
      q.used = max(0, min(q.used + amount, MOST_COUNTED))
      if amount > 0 then take_alerts(q) end
      return true
    end

    function A.cancel(q, amount, ticket)
      return A.adjust(q, -amount, ticket)
    end

    function A.grant(q, amount, id)
      if id > 0 and not add_grant_id(q, id) then return false end
      q.granted = min(q.granted + amount, MOST_COUNTED)
      return true
    end

    function A.raise(q, remaining)
      if q.capacity - remaining <= q.used then return false end
      q.used = q.capacity - remaining
      return true
    end

    -- Takes in all of a replayed tally but its usage, which it returns as a level to raise to.
    function A.recall(q, words)
      local starts_at, ends_at, id, used, granted, rest =
        words:match('|.*| (%d+) (%d+) (%d+) (%d+) (%d+) (.*)')
      starts_at, ends_at, id = starts_at + 0.0, ends_at + 0.0, id + 0.0
      local is_over = ends_at <= now or (q.is_running and ends_at <= q.starts_at)
      if is_over or starts_at > now + 60 * SECOND then return q.capacity, 0 end
      if not q.is_running or q.ends_at <= starts_at then
        q.starts_at, q.ends_at, q.schedule_id = starts_at, ends_at, id
        q.used, q.granted, q.alerted, q.alerted_before = 0, 0, {}, 0
      elseif id ~= UNKNOWN_SCHEDULE then
        q.ends_at, q.schedule_id = ends_at, id
      end
      q.granted, q.is_running = max(q.granted, granted + 0.0), true
      for share in rest:gmatch(',(%d+)') do note_alerted(q, tonumber(share)) end
      for grant_id in rest:gmatch(';(%d+)') do add_grant_id(q, grant_id + 0.0) end
      return q.capacity - used, q.ends_at - now
    end

    return A
  end

  return {
    load = load, dump = dump, wait = wait, figures = figures, take = take, amendments = amendments,
    refuse = refuse, report = report, cannot_reserve = true,
  }
end
