-- concurrent. Stored: format, written at, then a (ticket, end of lease) for each slot.

local function slots(now)
  local LEASE, SUGGESTED_WAIT = 10 * SECOND, SECOND
  local S = { cannot_reserve = true, lifetime = LEASE }

  function S.load(s, value)
    s.leases, s.held, s.last_ticket = {}, 0, 0
    if not value or #value % 16 ~= 9 then return end
    local _, written_at = struct.unpack('<Bd', value)
    s.stepped_back = now < written_at
    for offset = 10, #value, 16 do
      local ticket, lease = struct.unpack('<dd', value, offset)
      lease = lease - max(0, written_at - now)
      if lease > now then
        s.leases[ticket], s.held, s.last_ticket = lease, s.held + 1, max(s.last_ticket, ticket)
      end
    end
  end

  function S.dump(s)
    local parts = { struct.pack('<Bd', FORMAT, now) }
    for ticket, lease in pairs(s.leases) do parts[#parts + 1] = struct.pack('<dd', ticket, lease) end
    return table.concat(parts)
  end

  function S.wait(s)
    return s.held < s.capacity and 0 or SUGGESTED_WAIT
  end

  function S.figures(s)
    return max(0, s.capacity - s.held), (s.held > 0 or s.capacity == 0) and SUGGESTED_WAIT or 0
  end

  function S.take(s)
    local ticket = max(now, s.last_ticket + 1)
    s.leases[ticket], s.held = now + LEASE, s.held + 1
    return ticket
  end

  function S.cancel(s, _, ticket)
    if s.leases[ticket] then s.leases[ticket], s.held = nil, s.held - 1 end
    return true
  end

  function S.adjust(s, amount, ticket)
    if amount < 0 then return S.cancel(s, 1, ticket) end
    if amount > 0 and not s.leases[ticket] then s.leases[ticket], s.held = 0, s.held + 1 end
    if s.leases[ticket] then s.leases[ticket] = now + LEASE end
    return true
  end

  return S
end
