-- quota. Stored: format, starts at, ends at, schedule's id, used, granted, the number of alerted
-- shares, those shares, and the ids of grants.
--
-- Its argument ends with ' | ID B1 B2 B3 B4 SHARES': the schedule's id, four boundaries in a row
-- around the host's time, and the shares to alert at, each after a comma. The server's clock picks
-- the period. In a replay there follows ' | ' and the tally to restore, as its five numbers,
-- then each alerted share after a comma, and then each id of a grant after a semicolon.

local function quota()
  local FIXED, FIXED_SIZE = '<BdddddH', 43
  local WHOLE_SHARE, UNKNOWN_SCHEDULE, MOST_COUNTED, MOST_GRANT_IDS = 10000, 0, 1e15, 1000
  -- A key outlives its period for a clock that steps back, and for a grant that is sent again.
  local KEPT_AFTER_PERIOD, KEPT_WITH_GRANTS = 86400 * SECOND, 31 * 86400 * SECOND

  -- Whether a row of packed items, all as long as `item`, has that one.
  local function holds(row, item)
    for at = 1, #row, #item do
      if row:sub(at, at + #item - 1) == item then return true end
    end
  end

  -- The start and end of the period that holds `time`, and whether they are only a guess.
  local function period_at(q, time)
    local b1, b2, b3, b4 = q.words:match('| %d+ (%S+) (%S+) (%S+) (%S+)')
    b1, b2, b3, b4 = b1 + 0.0, b2 + 0.0, b3 + 0.0, b4 + 0.0
    if time >= b1 and time < b2 then return b1, b2 end
    if time >= b2 and time < b3 then return b2, b3 end
    if time >= b3 and time < b4 then return b3, b4 end
    -- The host's clock is out by a whole period. Guess, until a better host moves the end.
    local known = time < b1 and b1 or b4
    local start = known + floor((time - known) / q.period) * q.period
    return start, start + q.period, true
  end

  local function load(q, value, words)
    local starts_at, ends_at, stored_id, used, granted, alerted, grant_ids = 0, 0, 0, 0, 0, '', ''
    if value and #value >= FIXED_SIZE then
      local _, start, finish, id, spent, extra, alerts = struct.unpack(FIXED, value)
      local ids_size = #value - FIXED_SIZE - 2 * alerts
      local is_valid = start >= 0 and finish >= start and finish <= now + LONGEST_WAIT
        and id >= 0 and id <= 2 ^ 32 and spent >= 0 and spent <= 2 * MOST_COUNTED
        and extra >= 0 and extra <= MOST_COUNTED
        and start % 1 + finish % 1 + id % 1 + spent % 1 + extra % 1 == 0
        and ids_size >= 0 and ids_size % 8 == 0 and ids_size <= 8 * MOST_GRANT_IDS
      if is_valid and now < finish + (ids_size > 0 and KEPT_WITH_GRANTS or KEPT_AFTER_PERIOD) then
        starts_at, ends_at, stored_id, used, granted = start, finish, id, spent, extra
        if alerts > 0 then alerted = value:sub(FIXED_SIZE + 1, FIXED_SIZE + 2 * alerts) end
        if ids_size > 0 then grant_ids = value:sub(-ids_size) end
      end
    end
    q.words = words
    local id = words:match('| (%d+)') + 0.0
    if now >= ends_at then
      local start, finish, is_guess = period_at(q, now)
      starts_at, ends_at = max(start, ends_at), finish
      stored_id = is_guess and UNKNOWN_SCHEDULE or id
      used, granted, alerted, q.is_new = 0, 0, '', true
    elseif id ~= stored_id and id ~= UNKNOWN_SCHEDULE then
      local _, finish, is_guess = period_at(q, max(now, starts_at))
      if not is_guess then ends_at, stored_id, q.has_moved = finish, id, true end
    end
    q.starts_at, q.ends_at, q.schedule_id = starts_at, ends_at, stored_id
    q.used, q.granted, q.alerted, q.grant_ids = used, granted, alerted, grant_ids
  end

  local function dump(q, reset_after)
    local alerts = floor(#q.alerted / 2)
    local numbers =
      struct.pack(FIXED, FORMAT, q.starts_at, q.ends_at, q.schedule_id, q.used, q.granted, alerts)
    local kept = q.grant_ids == '' and KEPT_AFTER_PERIOD or KEPT_WITH_GRANTS
    return numbers .. q.alerted .. q.grant_ids, reset_after + kept
  end

  local function wait(q, amount)
    if q.used + amount <= q.capacity + q.granted then return 0 end
    return amount > q.capacity and NEVER or q.ends_at - now
  end

  local function figures(q)
    return max(0, q.capacity + q.granted - q.used), q.ends_at - now
  end

  local function take_alerts(q, is_refusal)
    if q.words:byte(-1) == 32 then return end -- it ends with a space, and so has no shares
    -- A request that is larger than the whole quota does not show that the caller has run out.
    local has_run_out = is_refusal and q.amount <= q.capacity + q.granted
    for digits in q.words:match('| %S+ %S+ %S+ %S+ %S+ ([,%d]*)'):gmatch('%d+') do
      local share = tonumber(digits)
      local threshold = divide(q.capacity + q.granted, share, WHOLE_SHARE - 1, WHOLE_SHARE)
      local packed = struct.pack('<H', share)
      local is_due = q.used >= max(threshold, 1) or (has_run_out and share == WHOLE_SHARE)
      if is_due and not holds(q.alerted, packed) then
        q.alerted, q.new_alerts = q.alerted .. packed, (q.new_alerts or 0) + 1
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
    return q.has_moved or q.new_alerts
  end

  -- Appends the tally to a reply. The last `new_alerts` of its shares are this step's.
  local function report(q, reply)
    local n, alerts = #reply, #q.alerted / 2
    reply[n + 1], reply[n + 2], reply[n + 3] = q.starts_at, q.ends_at, q.schedule_id
    reply[n + 4], reply[n + 5] = q.used, q.granted
    reply[n + 6], reply[n + 7] = q.new_alerts or 0, alerts
    for at = 1, #q.alerted, 2 do reply[#reply + 1] = struct.unpack('<H', q.alerted, at) end
  end

  local function amendments()
    local A = {}

    local function add_grant_id(q, id)
      local packed = struct.pack('<d', id)
      if holds(q.grant_ids, packed) then return false end
      q.grant_ids = (q.grant_ids .. packed):sub(-8 * MOST_GRANT_IDS)
      return true
    end

    function A.adjust(q, amount, ticket)
      if (ticket > 0 and ticket < q.starts_at) or (amount <= 0 and q.is_new) then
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
    function A.recall(q)
      local starts_at, ends_at, id, used, granted, rest =
        q.words:match('|.*| (%d+) (%d+) (%d+) (%d+) (%d+) (.*)')
      starts_at, ends_at, id = starts_at + 0.0, ends_at + 0.0, id + 0.0
      local is_over = ends_at <= now or (not q.is_new and ends_at <= q.starts_at)
      if is_over or starts_at > now + 60 * SECOND then return q.capacity, 0 end
      if q.is_new or q.ends_at <= starts_at then
        q.starts_at, q.ends_at, q.schedule_id = starts_at, ends_at, id
        q.used, q.granted, q.alerted = 0, 0, ''
      elseif id ~= UNKNOWN_SCHEDULE then
        q.ends_at, q.schedule_id = ends_at, id
      end
      q.granted, q.is_new = max(q.granted, granted + 0.0), false
      for share in rest:gmatch(',(%d+)') do
        local packed = struct.pack('<H', tonumber(share))
        if not holds(q.alerted, packed) then q.alerted = q.alerted .. packed end
      end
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
