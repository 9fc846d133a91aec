-- concurrent. Stored: format, written at, then a (ticket, end of lease) for each slot.

local LEASE = 10000000
local SUGGESTED_WAIT = 1000000

local function slots(budget, value, now)
  local tickets, leases = {}, {}
  if value and #value % 16 == 9 then
    local _, written_at = struct.unpack('<Bd', value)
    budget.stepped_back = now < written_at
    for offset = 10, #value, 16 do
      local ticket, lease = struct.unpack('<dd', value, offset)
      lease = lease - max(0, written_at - now)
      if lease > now then tickets[#tickets + 1], leases[#leases + 1] = ticket, lease end
    end
  end

  return function(op, amount, detail)
    local free = budget.capacity - #tickets
    if op == 'wait' then
      return free > 0 and 0 or SUGGESTED_WAIT
    elseif op == 'figures' then
      return max(0, free), (#tickets > 0 or free == 0) and SUGGESTED_WAIT or 0
    elseif op == 'value' then
      local parts = { struct.pack('<Bd', FORMAT, now) }
      for i = 1, #tickets do parts[i + 1] = struct.pack('<dd', tickets[i], leases[i]) end
      return table.concat(parts), LEASE
    elseif op == 'take' then
      local ticket = now
      for i = 1, #tickets do ticket = max(ticket, tickets[i] + 1) end
      tickets[#tickets + 1], leases[#leases + 1] = ticket, now + LEASE
      return ticket
    end
    for i = 1, #tickets do
      if tickets[i] == detail then
        if op == 'adjust' and amount >= 0 then
          leases[i] = now + LEASE
        else
          table.remove(tickets, i)
          table.remove(leases, i)
        end
        break
      end
    end
    return true
  end
end
