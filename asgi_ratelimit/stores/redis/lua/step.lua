-- One step. ARGV is the operation, then for each key: kind (b, w or s; a capital for a shadow),
-- count, period, capacity, amount and detail. The reply is the delay (-1: refused), then for each
-- key: wait, remaining, time until full and ticket. core/step.py says what these mean.

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local op = ARGV[1]

local function save(key, apply)
  local remaining, reset_after = apply('figures')
  if reset_after == 0 then
    redis.call('DEL', key)
  else
    local value, lifetime = apply('value', reset_after)
    redis.call('SET', key, value, 'PX', string.format('%d', (lifetime or reset_after) / 1000 + 2))
  end
  return remaining, reset_after
end

local budgets, delay, refused, shadow_refused = {}, 0, false, false
for i = 1, #KEYS do
  local at = i * 6 - 4
  local kind = ARGV[at]
  local budget = {
    count = ARGV[at + 1] + 0, period = ARGV[at + 2] + 0, capacity = ARGV[at + 3] + 0,
    amount = ARGV[at + 4] + 0, detail = ARGV[at + 5] + 0,
    shadow = kind == 'B' or kind == 'W' or kind == 'S',
    stepped_back = false, apply = false, wait = 0, fits = false,
  }
  local algorithm = (kind == 'b' or kind == 'B') and bucket
    or (kind == 'w' or kind == 'W') and window or slots
  local value = redis.pcall('GET', KEYS[i])
  if type(value) == 'table' and not value.err:find('WRONGTYPE') then return value end
  budget.apply = algorithm(budget, type(value) == 'string' and value:byte() == FORMAT and value, now)
  budgets[i] = budget

  if op == 'charge' or op == 'peek' then
    local needed = max(budget.amount, 1)
    budget.wait = needed > budget.capacity and NEVER or budget.apply('wait', needed)
    local patience = (op == 'charge' and algorithm ~= slots) and budget.detail or 0
    budget.fits = budget.wait <= patience
    if budget.shadow then
      shadow_refused = shadow_refused or not budget.fits
    else
      refused, delay = refused or not budget.fits, max(delay, budget.wait)
    end
  end
end

local reply = { refused and -1 or delay }
for i, budget in ipairs(budgets) do
  local apply, ticket, changed = budget.apply, 0, false
  if op == 'charge' then
    if budget.fits and not refused and not (budget.shadow and shadow_refused) then
      local turn = (budget.detail > 0 and not budget.shadow) and delay or budget.wait
      ticket, changed = apply('take', budget.amount, turn), true
    elseif budget.stepped_back and not budget.fits then
      -- Dated anew, or nothing would drain until the clock had caught up.
      changed = apply('adjust', 0, 0)
    end
  elseif op ~= 'peek' then
    changed = apply(op, budget.amount, budget.detail)
    ticket = changed and ANY_TICKET or 0
    budget.wait = budget.capacity == 0 and NEVER or apply('wait', 1)
  end
  local remaining, reset_after
  if changed then
    remaining, reset_after = save(KEYS[i], apply)
  else
    remaining, reset_after = apply('figures')
  end
  local at = i * 4 - 2
  reply[at], reply[at + 1], reply[at + 2], reply[at + 3] = budget.wait, remaining, reset_after, ticket
end
return reply
