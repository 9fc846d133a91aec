-- concurrent. Stored: format, written at, then a (ticket, end of lease) for each slot.

local function slots()
  local SUGGESTED_WAIT = SECOND
  -- Five times what a policy may allow, for the slots that hosts put back after an outage.
  local MOST_SLOTS = 50000

  local function load(s, value)
    s.leases, s.held, s.last_ticket = {}, 0, 0
    if not value or #value % 16 ~= 9 or #value > 16 * MOST_SLOTS then return end
    local _, written_at = struct.unpack('<Bd', value)
    if not (written_at >= 0 and written_at <= NEVER) then return end
    local leases, held, last_ticket, step_back = {}, 0, 0, max(0, written_at - now)
    for offset = 10, #value, 16 do
      local ticket, lease = struct.unpack('<dd', value, offset)
      local is_valid = ticket >= 0 and ticket < 2 ^ 63 and ticket % 1 == 0
        and lease > written_at and lease <= written_at + LEASE
      if not is_valid then return end
      if lease - step_back > now and not leases[ticket] then
        leases[ticket], held = lease - step_back, held + 1
        if ticket > last_ticket and ticket < NEVER - MOST_SLOTS then last_ticket = ticket end
      end
    end
    s.leases, s.held, s.last_ticket, s.stepped_back = leases, held, last_ticket, step_back > 0
  end

  local function dump(s)
    local parts = { struct.pack('<Bd', FORMAT, now) }
    for ticket, lease in pairs(s.leases) do parts[#parts + 1] = struct.pack('<dd', ticket, lease) end
    return table.concat(parts), LEASE
  end

  local function wait(s)
    return s.held < s.capacity and 0 or SUGGESTED_WAIT
  end

  local function figures(s)
    return max(0, s.capacity - s.held), (s.held > 0 or s.capacity == 0) and SUGGESTED_WAIT or 0
  end

  local function take(s)
    local ticket = max(now, s.last_ticket + 1)
    s.leases[ticket], s.held = now + LEASE, s.held + 1
    return ticket
  end

  local function amendments()
    local A = {}

    function A.cancel(s, _, ticket)
      if s.leases[ticket] then s.leases[ticket], s.held = nil, s.held - 1 end
      return true
    end

    local function adjust_one(s, amount, ticket)
      if amount < 0 then return A.cancel(s, 1, ticket) end
      if amount > 0 and not s.leases[ticket] then s.leases[ticket], s.held = 0, s.held + 1 end
      if s.leases[ticket] then s.leases[ticket] = now + LEASE end
    end

    function A.adjust(s, amount, ticket, words)
      adjust_one(s, amount, ticket)
      for other in (words or ''):gmatch(',(%d+)') do adjust_one(s, amount, other + 0.0) end
      return true
    end

    return A
  end

  return {
    load = load, dump = dump, wait = wait, figures = figures, take = take, amendments = amendments,
    cannot_book = true,
  }
end
