-- A row of reservations has a ticket, an amount and the end of a lease for each.

local RESERVATION, RESERVATION_SIZE = '<i8i8i8', 24

-- Returns the row without them, and their sum.
local function drop_lapsed(row)
  local start, freed = 1, 0
  while start < #row do
    local _, amount, ends_at = struct.unpack(RESERVATION, row, start)
    if now < ends_at and ends_at <= now + 2 * LEASE then break end
    start, freed = start + RESERVATION_SIZE, freed + amount
  end
  return start > 1 and row:sub(start) or row, freed
end

-- `leases` has ',TICKET:AMOUNT' for each. Returns the row, and the sum that is freed.
local function renew(row, leases)
  local positions, wanted = {}, {}
  for ticket, amount in leases:gmatch(',(%d+):(%d+)') do
    local packed, at = struct.pack('<i8', ticket + 0.0), 0
    repeat at = row:find(packed, at + 1, true) until not at or at % RESERVATION_SIZE == 1
    if at and not wanted[at] then positions[#positions + 1], wanted[at] = at, amount + 0.0 end
  end
  table.sort(positions)
  local others, renewed, start, freed = {}, {}, 1, 0
  for i, at in ipairs(positions) do
    local ticket, amount = struct.unpack(RESERVATION, row, at)
    local kept = min(amount, wanted[at])
    others[i] = row:sub(start, at - 1)
    renewed[i] = kept > 0 and struct.pack(RESERVATION, ticket, kept, now + LEASE) or ''
    start, freed = at + RESERVATION_SIZE, freed + amount - kept
  end
  return table.concat(others) .. row:sub(start) .. table.concat(renewed), freed
end

-- A rate's reservations. Stored: format, the last ticket, their sum, and the row.
local function reservations()
  local function load(r, value)
    r.ticket, r.total, r.row = 0, 0, ''
    if not value or #value % RESERVATION_SIZE ~= 17 then return end
    local _, ticket, total = struct.unpack('<Bi8i8', value)
    local row, freed = drop_lapsed(value:sub(18))
    if ticket >= 0 and ticket < NEVER and total >= freed and total <= r.capacity then
      r.ticket, r.total, r.row = ticket, total - freed, row
    end
  end

  local function take(r, amount)
    r.ticket, r.total = max(now, r.ticket + 1), r.total + amount
    r.row = r.row .. struct.pack(RESERVATION, r.ticket, amount, now + LEASE)
    return r.ticket
  end

  local function adjust(r, _, _, words)
    local row, freed = renew(r.row, words)
    r.row, r.total = row, max(0, r.total - freed)
    return true
  end

  return {
    load = load, take = take, cannot_book = true,
    dump = function(r) return struct.pack('<Bi8i8', FORMAT, r.ticket, r.total) .. r.row end,
    wait = function() return 0 end,
    figures = function(r) return r.capacity - r.total, r.total > 0 and LEASE or 0 end,
    amendments = function() return { adjust = adjust, cancel = adjust } end,
  }
end
