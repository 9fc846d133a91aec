-- A quota is a hash. Its field m has the meter, as core/meter.py packs it, and then the row of
-- reservations. Its field b has the books, which only Python reads. A step that needs the books is
-- answered with them, and comes again with a posting: the meter and books to store in their place.
--
-- The argument goes on after step.lua's words: any leases, ' | ', the numbers that `open_quota`
-- names, and for a posting a newline and its bytes.
--
-- The key has no TTL, or a volatile-* policy would evict it. Hosts sweep it instead, unless the
-- server is behind a proxy, which gives no run.


-- A meter is 3 bytes of format and count, 80 of the ten numbers that a charge changes, and then what
-- only a posting changes. Its last number is its expiry, and 2 bytes follow for each alerted share.
local CHANGING, METER_SIZE = '<i8i8i8i8i8i8i8i8i8i8', 219

-- Returns nothing for a value that is no meter.
local function read_meter(value)
  if #value < METER_SIZE or value:byte() ~= FORMAT then return end
  local _, alerts, written_at, included, granted, overage, debt, credit, reserved, allowance,
    most_overage, rollover, edition, valid_until, run, line, schedule_id, alerted_under,
    other_included, other_granted, other_overage =
    struct.unpack('<BHi8i8i8i8i8i8i8i8i8i8i8i8i8i8i8i8i8i8i8', value)
  local size = METER_SIZE + 2 * alerts
  if #value < size then return end
  return {
    start = value:sub(1, 3), posted = value:sub(84, size), size = size,
    written_at = written_at, included = included, granted = granted, overage = overage, debt = debt,
    credit = credit, reserved = reserved, allowance = allowance, most_overage = most_overage,
    rollover = rollover, edition = edition, valid_until = valid_until, run = run, line = line,
    schedule_id = schedule_id, alerted_under = alerted_under, other_included = other_included,
    other_granted = other_granted, other_overage = other_overage,
  }
end

local function draw(m, amount)
  amount, m.overage = amount + m.debt, m.overage - m.debt
  local included = min(amount, max(0, m.allowance - m.included))
  local granted = min(amount - included, m.credit)
  local allowed = min(amount - included - granted, max(0, m.most_overage - m.overage))
  m.debt = min(amount - included - granted - allowed, 1e15)
  m.included, m.granted, m.credit = m.included + included, m.granted + granted, m.credit - granted
  m.overage = m.overage + allowed + m.debt
end

-- Draws an amount or gives it back. Returns false if the open line has too little for that.
local function spend(m, amount)
  if amount >= 0 then
    draw(m, amount)
    return true
  end
  local included, granted, overage =
    m.included - m.other_included, m.granted - m.other_granted, m.overage - m.other_overage
  if -amount > included + granted + overage then return false end
  overage = min(-amount, max(0, overage))
  granted = min(-amount - overage, max(0, granted))
  m.included = m.included - min(-amount - overage - granted, max(0, included))
  m.granted, m.credit = m.granted - granted, m.credit + granted
  m.overage, m.debt = m.overage - overage, max(0, m.debt - overage)
  return true
end

-- A posting starts with the edition and the spending that it was worked out from. Charges that have
-- come in since then are carried over, so that a busy quota cannot keep it out.
local function take_posting(q, posting)
  local stored, m, used = q.meter, read_meter(posting:sub(17)), struct.unpack('<i8', posting, 9)
  local edition = stored and stored.posted:sub(1, 8) or string.rep('\0', 8)
  if now >= m.valid_until or posting:sub(1, 8) ~= edition then return false end
  if stored and used < NEVER then -- or else the host found it corrupt
    m.written_at, m.reserved = max(m.written_at, stored.written_at + 1), stored.reserved
    if not spend(m, stored.included + stored.granted + stored.overage - used) then return false end
  end
  q.meter, q.books = m, posting:sub(17 + m.size)
  return true
end

-- Works out the step on one quota, and writes nothing. Its result `needs_posting`, or else says
-- whether a charge `fits`. With `as_stored`, a posting is ignored.
local function open_quota(key, former_key, words, as_stored)
  local capacity, amount, ticket, leases, most_overage, rollover, schedule_id, run, edition,
    reserves, rest =
    words:match('^%a+ %d+ %d+ (%d+) (%S+) (%d+)(%S*) | (%d+) (%d+) (%d+) (%d+) (%d+) (%d) ()')
  capacity, amount, schedule_id, run = capacity + 0.0, amount + 0.0, schedule_id + 0.0, run + 0.0
  local q = {
    key = key, former_key = former_key, amount = amount, reserves = reserves == '1', row = '',
    known_edition = edition + 0.0, needs_posting = true,
  }
  local value = redis.pcall('HGET', key, 'm')
  if type(value) == 'table' then
    if not value.err:find('WRONGTYPE') then redis.call('HGET', key, 'm') end -- raises it
    q.is_foreign, value = true, false
  end
  local m = value and read_meter(value)
  if m and #value > m.size and (#value - m.size) % RESERVATION_SIZE == 0 then
    local freed
    q.row, freed = drop_lapsed(value:sub(m.size + 1))
    m.reserved = m.reserved - freed
  end
  if m and q.row == '' then m.reserved = 0 end
  q.meter = m

  local posting_at = not as_stored and words:find('\n', rest, true)
  if posting_at then
    if not take_posting(q, words:sub(posting_at + 1)) then return q end
    q.is_changed = true
    if amount < 0 then amount, q.amount = 0, 0 end -- the posting has made the refund
  end
  if op == 'peek' or op == 'post' or op == 'reset' then
    q.needs_posting = not posting_at
    return q
  end

  m = q.meter
  if not m then
    local starts_at, ends_at, day_start, day_end, expires_at =
      words:match('^(%d+) (%d+) (%d+) (%d+) (%d+)', rest)
    if now < day_start + 0.0 or now >= day_end + 0.0 or read(former_key) then return q end
    q.is_new = true
    -- As Meter.fresh, in the order of Meter's fields: from written_at, edition and starts_at on.
    m = read_meter(
      struct.pack('<BHi8', FORMAT, 0, now - 1) .. string.rep('\0', 72)
        .. struct.pack(CHANGING, now, day_end + 0.0, run, now, schedule_id, NEVER, 0, 0, 0, 0)
        .. struct.pack('<i8i8i8i8i8i8i8', starts_at + 0.0, ends_at + 0.0, starts_at + 0.0,
          day_start + 0.0, day_end + 0.0, ends_at + 0.0, expires_at + 0.0)
    )
    q.meter = m
  elseif now >= m.valid_until or run ~= m.run or capacity > m.alerted_under
    or (schedule_id ~= m.schedule_id and schedule_id ~= 0) then
    return q
  end
  if op ~= 'charge' and amount < 0 and not q.is_new then
    ticket = ticket + 0.0
    local in_line = m.included + m.granted + m.overage
      - m.other_included - m.other_granted - m.other_overage
    if (ticket > 0 and ticket < m.line) or -amount > in_line then return q end
  end

  m.allowance, m.most_overage, m.rollover = capacity, most_overage + 0.0, rollover + 0.0
  local room = max(0, capacity - m.included) + m.credit - m.debt
    + max(0, m.most_overage - m.overage + m.debt)
  q.needs_posting, q.fits, q.leases = false, max(amount, 1) <= room - m.reserved, leases
  return q
end

-- Applies a charge or an adjustment to the meter, and returns its ticket.
local function apply_to_quota(q)
  local m = q.meter
  if op ~= 'charge' and q.is_new and q.amount <= 0 then return 0 end
  m.written_at, q.is_changed = max(now, m.written_at + 1), true
  if op ~= 'charge' or not q.reserves then
    spend(m, q.amount)
  elseif q.amount > 0 then
    q.row = q.row .. struct.pack(RESERVATION, m.written_at, q.amount, now + LEASE)
    m.reserved = m.reserved + q.amount
  end
  if q.leases ~= '' then
    local freed
    q.row, freed = renew(q.row, q.leases)
    m.reserved = m.reserved - freed
  end
  return op == 'charge' and m.written_at or ANY_TICKET
end

-- Stores what has changed, and adds three strings to the reply: the meter, and the books and the
-- former record if the host needs them.
local function close_quota(q, reply)
  local m, meter, books, former = q.meter, '', false, false
  if m then
    meter = m.start .. struct.pack(CHANGING, m.written_at, m.included, m.granted, m.overage, m.debt,
      m.credit, m.reserved, m.allowance, m.most_overage, m.rollover) .. m.posted
  end
  if q.is_changed then
    if q.is_foreign then redis.call('DEL', q.key) end
    redis.call('HSET', q.key, 'm', meter .. q.row)
    if q.books then redis.call('HSET', q.key, 'b', q.books) end
    if q.books or q.is_new then
      local expires_at = struct.unpack('<i8', meter, METER_SIZE - 7)
      if m.run == 0 and expires_at < NEVER then
        redis.call('PEXPIRE', q.key, as_ttl(expires_at - now))
      elseif q.books then
        redis.call('PERSIST', q.key)
      end
    end
  end
  local is_news = m and not q.books and m.edition ~= q.known_edition and m.edition ~= m.line
  if m and (q.needs_posting or is_news) then books = redis.call('HGET', q.key, 'b') end
  if q.needs_posting then former = read(q.former_key) end
  local n = #reply
  reply[n + 1], reply[n + 2], reply[n + 3] = meter, books or '', former or ''
end
