-- One step. ARGV is the operation, then for each key six words: kind (b, w or s; a capital for a
-- shadow), count, period, capacity, amount and detail. The reply is the delay (-1: refused), then
-- for each key: wait, remaining, time until full and ticket. core/step.py says what these mean.

local time = redis.call('TIME')
local now = time[1] * SECOND + time[2]
local op = ARGV[1]

local budgets, delay, refused, shadow_refused = {}, 0, false, false
for i = 1, #KEYS do
  local kind, count, period, capacity, amount, detail =
    ARGV[i + 1]:match('^(%a) (%d+) (%d+) (%d+) (%S+) (%d+)$')
  local shadow = kind:byte() < 97
  if shadow then kind = kind:lower() end
  -- Redis runs the whole script for each call, so only the algorithm in use is built.
  local algorithm = ALGORITHMS[kind](now)
  local budget = {
    count = count + 0, period = period + 0, capacity = capacity + 0, amount = amount + 0,
    detail = detail + 0, algorithm = algorithm, shadow = shadow, wait = 0, fits = false,
  }
  budgets[i] = budget
  local value = redis.pcall('GET', KEYS[i])
  if type(value) == 'table' and not value.err:find('WRONGTYPE') then return value end
  algorithm.load(budget, type(value) == 'string' and value:byte() == FORMAT and value)

  if op == 'charge' or op == 'peek' then
    local needed = max(budget.amount, 1)
    local patience = (op == 'peek' or algorithm.cannot_reserve) and 0 or budget.detail
    budget.wait = needed > budget.capacity and NEVER or algorithm.wait(budget, needed)
    budget.fits = budget.wait <= patience
    if budget.shadow then
      shadow_refused = shadow_refused or not budget.fits
    else
      refused, delay = refused or not budget.fits, max(delay, budget.wait)
    end
  end
end

local reply = { refused and -1 or delay }
for i = 1, #budgets do
  local budget = budgets[i]
  local algorithm, ticket, changed = budget.algorithm, 0, false
  if op == 'charge' then
    if budget.fits and not refused and not (budget.shadow and shadow_refused) then
      local turn = (budget.detail > 0 and not budget.shadow) and delay or budget.wait
      ticket, changed = algorithm.take(budget, budget.amount, turn), true
    elseif budget.stepped_back and not budget.fits then
      -- Dated anew, or nothing would drain until the clock had caught up.
      changed = algorithm.adjust(budget, 0, 0)
    end
  elseif op ~= 'peek' then
    changed = algorithm[op](budget, budget.amount, budget.detail)
    ticket = changed and ANY_TICKET or 0
    budget.wait = budget.capacity == 0 and NEVER or algorithm.wait(budget, 1)
  end

  local remaining, reset_after = algorithm.figures(budget)
  if changed and reset_after == 0 then
    redis.call('DEL', KEYS[i])
  elseif changed then
    local lifetime = string.format('%d', (algorithm.lifetime or reset_after) / 1000 + 2)
    redis.call('SET', KEYS[i], algorithm.dump(budget, reset_after), 'PX', lifetime)
  end
  local at = i * 4 - 2
  reply[at], reply[at + 1], reply[at + 2], reply[at + 3] = budget.wait, remaining, reset_after, ticket
end
return reply
