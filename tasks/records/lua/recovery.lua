-- Finding the jobs that nothing else would move: their worker or message is gone, or the identical
-- job that they wait behind.

-- A gap between rounds means that workers could not reach Redis: it was restarting, loading, busy
-- or failing over. Their leases ran out through no fault of theirs, so they get time to renew them.
local GAP_SECONDS, GRACE_SECONDS = 5, 5

local function leases_count()
  local last = tonumber(call("GETSET", key("last sweep"), now)) or now
  if math.abs(now - last) > GAP_SECONDS then call("SET", key("grace"), now, "EX", GRACE_SECONDS) end
  return call("EXISTS", key("grace")) == 0
end

local function reap_leases()
  for job in due(key("leases"), 500) do lose_worker(job) end
end

-- When the last worker of a target has gone, any worker may try its verifications under qemu-user.
-- Its trials can go to no other.
local function reroute_unserved()
  for _, line in ipairs(call("SMEMBERS", key("lines"))) do
    local queue, index = string.match(line, "^[^:]+"), key("line:" .. line)
    if is_for_some_cpus(queue) and not is_served(queue) then
      for job in listed(call("ZRANGE", index, 0, -1), "ZREM", index) do
        if is_trial(job.id) then
          strand(job)
        else
          job.verify_on = nil
          restart(job, 0)
        end
      end
    end
  end
end

local function release_orphans()
  local some = call("HRANDFIELD", key("building"), 50, "WITHVALUES")
  for place = 1, #some, 2 do
    if not load(some[place + 1]) then release_waiting(some[place]) end
  end
end

-- Celery loses a message if its sender or its taker dies at the wrong moment. The line then holds
-- more jobs than the list holds messages, and the lost ones come to be its oldest. A message may
-- also just be on its way, so a job is sent again only if it looks lost twice running.
local function resend_lost()
  local suspected = {}
  for _, mark in ipairs(call("SMEMBERS", key("suspects"))) do suspected[mark] = true end
  call("DEL", key("suspects"))
  for _, line in ipairs(call("SMEMBERS", key("lines"))) do
    local waiting = call("ZCARD", key("line:" .. line))
    if waiting == 0 then
      call("SREM", key("lines"), line)
      call("DEL", line) -- Any message in it is stale, and no worker may be left to refuse it.
    end
    local missing = waiting - call("LLEN", line)
    local oldest = missing > 0 and call("ZRANGE", key("line:" .. line), 0, missing - 1, "WITHSCORES")
    for place = 1, oldest and #oldest or 0, 2 do
      local mark = oldest[place] .. " " .. oldest[place + 1]
      if suspected[mark] then
        tally("retries:message")
        for job in listed({ oldest[place] }, "ZREM", key("line:" .. line)) do to_outbox(job, 0) end
      else
        call("SADD", key("suspects"), mark)
      end
    end
  end
end

local function forget_expired()
  for _, batch in ipairs(call("ZRANGE", key("expiries"), "-inf", now, "BYSCORE")) do
    call("ZREM", key("batches"), batch)
    call("ZREM", key("expiries"), batch)
  end
end
