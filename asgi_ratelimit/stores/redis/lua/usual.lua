-- Redis runs the whole script for each call, and building functions is much of its cost. So the
-- usual step, in which every budget is a window with room, is decided before any more are built.
-- Any other step writes nothing here, and goes on to step.lua, which explains the arguments.

-- `values` has each budget's stored value, once that has been read.
local op, size, values = ARGV[1], #ARGV - 1, {}

if op == 'charge' then
  local reply, changed, former_key = { 0, 0, 0, 0, 0 }, {}, size
  for i = 1, size do
    local former, period, capacity, amount = ARGV[i + 1]:match('^w(b?) %d+ (%d+) (%d+) (%d+) %d+$')
    if not period or amount == '0' then break end
    period, capacity, amount = period + 0.0, capacity + 0.0, amount + 0.0
    local value, log, total = read(KEYS[i]), '', amount
    values[i], former_key = value, former_key + #former
    if value then
      local first, sum, last, shared, step_back = read_window(value, period, capacity)
      if first then
        if last > now or step_back > 0 or #value > MOST_ITEMS * ITEM_SIZE then break end
        total = sum + amount
        if share_an_item(last, now, period, capacity) then
          log, amount = value:sub(first, -ITEM_SIZE - 1), shared + amount
        else
          log = value:sub(first)
        end
      end
    elseif former ~= '' and read(KEYS[former_key]) then
      break
    end
    if total > capacity then break end
    changed[i] = struct.pack('<Bdd', FORMAT, now, total) .. log .. struct.pack('<dd', now, amount)
    local at = i * 4 - 2
    reply[at], reply[at + 1] = 0, floor(capacity - total)
    reply[at + 2], reply[at + 3] = floor(period), floor(now)
  end
  if changed[size] then
    for i = 1, size do write(KEYS[i], changed[i], reply[i * 4]) end
    return reply
  end
end
