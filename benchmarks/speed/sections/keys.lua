-- For wrk: cycle through the API keys, and end with one line of JSON.
-- Arguments: the format of a key, and how many there are.

local requests, turn = {}, 0

function init(args)
  for number = 1, tonumber(args[2]) do
    requests[number] = wrk.format("GET", "/", { ["X-API-Key"] = args[1]:format(number - 1) })
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "microseconds": %d, "p99_us": %d, "not_ok": %d, "socket_errors": %d}',
    summary.requests, summary.duration, latency:percentile(99), errors.status,
    errors.connect + errors.read + errors.write + errors.timeout
  ))
end
