-- Redis runs the whole script for each call, and building functions is much of its cost. So the
-- usual step, in which every rate is a window with room, is decided before any more are built.
-- Any other step writes nothing here, and goes on to step.lua, which explains the arguments.

-- By position: each budget's value once it has been read, and each window's once it is charged.
local op, size, values, charged = ARGV[1], #ARGV - 1, {}, {}

-- Returns the reply and whether there is a quota still to decide, or nothing for any other step.
local function charge_windows()
  local reply, former_key, has_quota = { 0, 0, 0, 0, 0 }, size, false
  for i = 1, size do
    local former, period, capacity, amount = ARGV[i + 1]:match('^w(b?) %d+ (%d+) (%d+) (%d+) %d+$')
    local at = i * 4 - 2
    if period and amount ~= '0' then
      period, capacity, amount = period + 0.0, capacity + 0.0, amount + 0.0
      local value, log, total = read(KEYS[i]), '', amount
      values[i], former_key = value, former_key + #former
      if not value and former ~= '' and read(KEYS[former_key]) then return end
      local first, sum, last, shared, step_back = read_window(value or '', period, capacity)
      if first then
        if last > now or step_back > 0 or #value > MOST_ITEMS * ITEM_SIZE then return end
        total = sum + amount
        if share_an_item(last, now, period, capacity) then
          log, amount = value:sub(first, -ITEM_SIZE - 1), shared + amount
        else
          log = value:sub(first)
        end
      end
      if total > capacity then return end
      charged[i] = struct.pack('<Bdd', FORMAT, now, total) .. log .. struct.pack('<dd', now, amount)
      reply[at], reply[at + 1] = 0, floor(capacity - total)
      reply[at + 2], reply[at + 3] = floor(period), floor(now)
    elseif ARGV[i + 1]:find('^[qQ]') then
      former_key, has_quota = former_key + 1, true
      reply[at], reply[at + 1], reply[at + 2], reply[at + 3] = 0, 0, 0, 0
    else
      return
    end
  end
  return reply, has_quota
end

local usual, has_quota
if op == 'charge' then usual, has_quota = charge_windows() end
if usual and not has_quota then
  for i = 1, size do write(KEYS[i], charged[i], usual[i * 4]) end
  return usual
end
