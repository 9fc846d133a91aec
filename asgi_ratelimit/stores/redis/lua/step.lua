-- One step. ARGV is the operation, then for each key six words: kind (b, w, s or q; a capital for a
-- shadow), count, period, capacity, amount and detail. The reply is the delay (-1: refused), then
-- for each key: wait, remaining, time until full and ticket. core/step.py says what these mean.
-- The detail is max_wait for a charge, and a ticket to adjust or cancel. For 'raise', the amount
-- and detail are what another store reported: what remained, and the time until full.
-- To adjust several slots of one key, their other tickets follow the first, each after a comma.
-- A quota has more words, and more numbers at the end of the reply; see quota.lua.

local time = redis.call('TIME')
local now = time[1] * SECOND + time[2]
local op = ARGV[1]

local budgets, delay, refused, shadow_refused = {}, 0, false, false
for i = 1, #KEYS do
  local kind, count, period, capacity, amount, detail =
    ARGV[i + 1]:match('^(%a) (%d+) (%d+) (%d+) (%S+) (%d+)')
  local shadow = kind:byte() < 97
  if shadow then kind = kind:lower() end
  -- Redis runs the whole script for each call, and building functions is much of its cost. So
  -- only the algorithm in use is built, and its `amendments` only when one is called for.
  local algorithm = ALGORITHMS[kind](now, op)
  local budget = {
    count = count + 0.0, period = period + 0.0, capacity = capacity + 0.0, amount = amount + 0.0,
    detail = detail + 0.0, algorithm = algorithm, shadow = shadow, wait = 0, fits = false,
  }
  budgets[i] = budget
  local value = redis.pcall('GET', KEYS[i])
  if type(value) == 'table' and not value.err:find('WRONGTYPE') then return value end
  algorithm.load(budget, type(value) == 'string' and value:byte() == FORMAT and value, ARGV[i + 1])

  if op == 'charge' or op == 'peek' then
    local needed = budget.amount > 0 and budget.amount or 1
    local max_wait = (op == 'peek' or algorithm.cannot_reserve) and 0 or budget.detail
    local size = budget.capacity + (budget.granted or 0)
    budget.wait = needed > size and NEVER or algorithm.wait(budget, needed)
    budget.fits = budget.wait <= max_wait
    if budget.shadow then
      shadow_refused = shadow_refused or not budget.fits
    else
      refused, delay = refused or not budget.fits, max(delay, budget.wait)
    end
  end
end

local reply = { refused and -1 or delay, 0, 0, 0, 0 }
for i = 1, #budgets do
  local budget = budgets[i]
  local algorithm, ticket, changed = budget.algorithm, 0, false
  if op == 'charge' then
    if budget.fits and not refused and not (budget.shadow and shadow_refused) then
      local start = (budget.detail > 0 and not budget.shadow) and delay or budget.wait
      ticket, changed = algorithm.take(budget, budget.amount, start), true
    elseif algorithm.refuse and not budget.fits then
      changed = algorithm.refuse(budget)
    elseif budget.stepped_back and not budget.fits then
      -- The server's clock has stepped back. Rewrite the record with the new time, or nothing
      -- would drain until the clock had caught up.
      changed = algorithm.amendments().adjust(budget, 0, 0)
    end
  elseif op ~= 'peek' then
    changed = algorithm.amendments()[op](budget, budget.amount, budget.detail, ARGV[i + 1])
    ticket = changed and ANY_TICKET or 0
    budget.wait = budget.capacity + (budget.granted or 0) == 0 and NEVER or algorithm.wait(budget, 1)
  end

  local remaining, reset_after = algorithm.figures(budget)
  if changed and reset_after == 0 then
    redis.call('DEL', KEYS[i])
  elseif changed then
    local value, lifetime = algorithm.dump(budget, reset_after)
    lifetime = string.format('%d', floor((lifetime or reset_after) / 1000 + 2))
    redis.call('SET', KEYS[i], value, 'PX', lifetime)
  end
  local at = i * 4 - 2
  reply[at], reply[at + 1], reply[at + 2], reply[at + 3] = budget.wait, remaining, reset_after, ticket
end
for i = 1, #budgets do
  local report = budgets[i].algorithm.report
  if report then report(budgets[i], reply) end
end
if math.tointeger then -- Lua 5.4, where a float would stay a float in the reply
  for i = 1, #reply do reply[i] = floor(reply[i]) end
end
return reply
