-- One step. ARGV is the operation, then for each budget six words: kind (b, w, s, r or q; a capital
-- for a shadow), count, period, capacity, amount and detail. The reply is the delay (-1: refused), then
-- for each budget: wait, remaining, time until full and ticket. core/step.py says what these mean.
-- The detail is max_wait for a charge, and a ticket to adjust or cancel. For 'raise', the amount
-- and detail are what another store reported: what remained, and the time until full.
-- To adjust several slots of one key, their other tickets follow the first, each after a comma.
--
-- A quota has more words; see quota.lua. Of its four numbers, only the ticket and whether it must
-- wait mean anything. The reply then ends with the time, and three strings for each quota. A delay
-- of -2 says that nothing was done, since each quota with a ticket needs a posting first.
--
-- KEYS has each budget's key. A kind that is followed by a b has a former budget, and the keys of
-- those come next. Last is the roster of each budget whose words end with a claimant; see fair.lua.
--
-- 'replay' applies what the server missed; see Missed in stores/contract.py. The words of an
-- adjustment are followed by a level to raise to, and letters for id (i), reset (r) and baseline
-- (b). Each budget has two last keys: a mark that its id was applied, and the baseline so far.

-- By position: each former budget's key, and each open quota.
local formers, quotas, last_key, needs_posting = {}, nil, size, false
for i = 1, size do
  local kind, former = ARGV[i + 1]:match('^(%a)(b?)')
  if former ~= '' then last_key, formers[i] = last_key + 1, KEYS[last_key + 1] end
  if kind == 'q' or kind == 'Q' then
    quotas = quotas or {}
    quotas[i] = open_quota(KEYS[i], formers[i], ARGV[i + 1])
    needs_posting = needs_posting or quotas[i].needs_posting
    usual = quotas[i].fits and usual
  end
end

local function finish(reply)
  if math.tointeger then -- Lua 5.4, where a float would stay a float in the reply
    for i = 1, #reply do reply[i] = floor(reply[i]) end
  end
  if quotas then
    reply[#reply + 1] = floor(now)
    for i = 1, size do
      if quotas[i] then close_quota(quotas[i], reply) end
    end
  end
  return reply
end

if needs_posting and op ~= 'peek' then
  local reply = { -2 }
  for i = 1, size do
    local q = quotas[i] and open_quota(KEYS[i], formers[i], ARGV[i + 1], true)
    local at = i * 4 - 2
    quotas[i] = q
    reply[at], reply[at + 1], reply[at + 2], reply[at + 3] = 0, 0, 0, q and q.needs_posting and 1 or 0
  end
  return finish(reply)
end

if usual then -- the windows have room, and so have the quotas
  for i = 1, size do
    if charged[i] then
      write(KEYS[i], charged[i], usual[i * 4])
    else
      usual[i * 4 + 1] = apply_to_quota(quotas[i])
    end
  end
  return finish(usual)
end

local budgets, delay, refused, shadow_refused = {}, 0, false, false
-- Whether a limit that is not fair refused. The caller then makes no claim on one that is.
local refused_unshared = false

local function open_budget(i, kind, shadow)
  local count, period, capacity, amount, detail = ARGV[i + 1]:match('^%a+ (%d+) (%d+) (%d+) (%S+) (%d+)')
  -- Only the algorithm in use is built, and its `amendments` only when one is called for.
  local algorithm = ALGORITHMS[kind]()
  local budget = {
    count = count + 0.0, period = period + 0.0, capacity = capacity + 0.0, amount = amount + 0.0,
    detail = detail + 0.0, algorithm = algorithm, shadow = shadow, wait = 0, fits = true,
  }
  if values[i] == nil then values[i] = read(KEYS[i]) end
  algorithm.load(budget, values[i])
  -- A sliding window with no value takes over what is spent of its former budget, a bucket.
  local former_value = formers[i] and not values[i] and budget.count > 0 and read(formers[i])
  if former_value then
    local former = { count = budget.count, period = budget.period, capacity = budget.capacity }
    bucket().load(former, former_value)
    budget.is_carried = algorithm.amendments().raise(budget, bucket().figures(former))
  end
  if op == 'charge' or op == 'peek' then
    local needed = budget.amount > 0 and budget.amount or 1
    local max_wait = (op == 'peek' or algorithm.cannot_book) and 0 or budget.detail
    budget.wait = needed > budget.capacity and NEVER or algorithm.wait(budget, needed)
    budget.fits = budget.wait <= max_wait
  end
  if last_key < #KEYS and ARGV[i + 1]:find('~', 1, true) then
    last_key = last_key + 1
    local has_share = op == 'charge' or ((op == 'adjust' or op == 'cancel') and not budget.leases)
    -- While a cluster moves the slot, the budget's own key stands in for a roster out of reach.
    if has_share and KEYS[last_key] ~= KEYS[i] then
      budget.roster = open_roster(KEYS[last_key], budget, ARGV[i + 1])
      if op == 'charge' then
        budget.wait = max(budget.wait, budget.roster.wait())
        budget.fits = budget.wait == 0
      end
    end
  end
  return budget
end

-- Returns whether it had not been applied before.
local function replay(i, budget)
  local remaining, reset_after, flags = ARGV[i + 1]:match(' (%d+) (%d+) (%a*)$')
  local id_key, baseline_key = KEYS[last_key + 2 * i - 1], KEYS[last_key + 2 * i]
  if flags:find('i') and redis.call('GET', id_key) then return false end
  local algorithm, amendments = budget.algorithm, budget.algorithm.amendments()
  remaining, reset_after = remaining + 0.0, reset_after + 0.0
  if flags:find('r') then
    algorithm.load(budget, false)
    if formers[i] then redis.call('DEL', formers[i]) end
  end
  -- Hosts remember overlapping parts of the same spending, so only the highest baseline counts.
  -- The first is compared with the budget itself, since the server may have kept its data.
  local baseline, spent = budget.capacity - remaining, budget.capacity - algorithm.figures(budget)
  local restored = flags:find('b') and tonumber(redis.call('GET', baseline_key))
  if not restored then
    if reset_after > 0 then amendments.raise(budget, remaining, reset_after) end
  elseif baseline > restored then
    amendments.adjust(budget, baseline - restored, 0)
  end
  if flags:find('b') then -- after a reset, no other host's baseline may be restored
    local highest = max(baseline, flags:find('r') and budget.capacity or restored or spent)
    write(baseline_key, string.format('%d', floor(highest)), max(reset_after, budget.period))
  end
  -- A day is far longer than a host goes on resending an id that was not acknowledged.
  if flags:find('i') then write(id_key, 1, 86400 * SECOND) end
  return amendments.adjust(budget, budget.amount, budget.detail)
end

-- Applies the step, and returns the budget's four numbers.
local function close_budget(i, budget)
  local algorithm, ticket, changed = budget.algorithm, 0, false
  if op == 'charge' then
    if budget.fits and not refused and not (budget.shadow and shadow_refused) then
      local start = (budget.detail > 0 and not budget.shadow) and delay or budget.wait
      ticket, changed = algorithm.take(budget, budget.amount, start), true
    elseif budget.stepped_back and not budget.fits then
      -- The server's clock has stepped back. Rewrite the record with the new time, or nothing
      -- would drain until the clock had caught up.
      changed = algorithm.amendments().adjust(budget, 0, 0)
    end
  elseif op == 'replay' then
    changed = replay(i, budget)
  elseif op ~= 'peek' then
    changed = algorithm.amendments()[op](budget, budget.amount, budget.detail, ARGV[i + 1])
    ticket = changed and ANY_TICKET or 0
    budget.wait = budget.capacity == 0 and NEVER or algorithm.wait(budget, 1)
  end

  if budget.roster and op == 'charge' then
    local is_turned_away = budget.wait > 0 and budget.wait < NEVER and not refused_unshared
    if ticket > 0 or is_turned_away then budget.roster.after(ticket) end
  elseif budget.roster and changed and budget.amount ~= 0 then
    budget.roster.amend(op == 'cancel' and -budget.amount or budget.amount)
  end

  -- What was carried over is stored even after a refusal, so that its wait stays true.
  changed = changed or (budget.is_carried and op ~= 'peek')
  local remaining, reset_after = algorithm.figures(budget)
  if changed and reset_after == 0 then
    redis.call('DEL', KEYS[i])
  elseif changed then
    local value, lifetime = algorithm.dump(budget, reset_after)
    write(KEYS[i], value, lifetime or reset_after)
  end
  return budget.wait, remaining, reset_after, ticket
end

for i = 1, size do
  local kind = ARGV[i + 1]:sub(1, 1)
  local shadow = kind:byte() < 97
  local budget = quotas and quotas[i] or open_budget(i, kind:lower(), shadow)
  budgets[i], budget.shadow = budget, shadow
  if op == 'charge' or (op == 'peek' and budget.algorithm) then
    if shadow then
      shadow_refused = shadow_refused or not budget.fits
    else
      refused, delay = refused or not budget.fits, max(delay, budget.wait or 0)
      refused_unshared = refused_unshared or not (budget.fits or budget.roster)
    end
  end
end

local reply = { refused and -1 or delay, 0, 0, 0, 0 }
for i = 1, size do
  local budget, at = budgets[i], i * 4 - 2
  if budget.algorithm then
    reply[at], reply[at + 1], reply[at + 2], reply[at + 3] = close_budget(i, budget)
  else
    local applies = op == 'adjust' or op == 'cancel' or (op == 'charge' and not refused)
    local wait = (op == 'charge' and not budget.fits) and 1 or 0
    reply[at], reply[at + 1], reply[at + 2] = wait, 0, 0
    reply[at + 3] = applies and apply_to_quota(budget) or 0
  end
end
return finish(reply)
