-- What writer.py may ask. Each command reads its arguments from `given`.

local commands = {}

local function held()
  local job = load(given.job)
  return job and job.token == given.token and job or nil
end

local function fits(job)
  local others = call("HVALS", key("load:" .. given.worker))
  local free = given.memory
  for _, bytes in ipairs(others) do free = free - bytes end
  return #others == 0 or job.memory <= free
end

-- Whether the taker cannot run the model that it would verify, and another worker can.
local function another_verifies(job)
  if job.verify_on or not contains(ON_TARGET, stage_name(job)) then return false end
  local target = target_of(job)
  return not contains(given.targets, target) and is_served(queue_of(job, nil, target))
end

local function lease(task)
  leave(task)
  task.place, task.token, task.worker = "lease", given.token, given.worker
  call("ZADD", key("leases"), now + LEASE_SECONDS, task.id)
  call("HSET", key("load:" .. task.worker), task.id, task.memory)
end

local function is_ours(job)
  return call("HGET", batch_key(job.batch), "compiler") == given.compiler
end

-- A built model may be timed on any CPU that runs it. The job's own kind may only take searches.
local function timing_cpu(job)
  local is_built = job.stage >= (contains(job.stages or USUAL_STAGES, "build") or math.huge)
  local may_time = is_built and job.cpu and contains(given.targets, target_of(job))
  return may_time and not is_served(queue_of(job, nil, job.cpu)) and given.cpu or job.cpu
end

local function work_of(job)
  local spec = call("HGET", batch_key(job.batch, ":specs"), job.index)
  return { spec = spec, stage = stage_name(job), input = job.output, cpu = timing_cpu(job) }
end

local function claim_trial(trial, claimed)
  local job = waiters_of(trial)()
  if not job then forget(trial) end
  if not job or not is_ours(job) then return false end
  if not claimed and not fits(trial) then
    restart(trial, 1)
    return false
  end
  lease(trial)
  trial.owner = job.id
  save(trial)
  local work = work_of(job)
  work.trial = call("HGET", key("trial calls"), trial.id)
  return work
end

-- The submitter has written the records, to expire soon. This makes the batch exist, all at once.
function commands.open()
  local batch = given.batch
  if call("ZSCORE", key("batches"), batch) then return true end
  if call("HLEN", batch_key(batch, ":jobs")) ~= given.total then return false end
  for _, part in ipairs(PARTS) do call("PERSIST", batch_key(batch, part)) end
  call("HSET", batch_key(batch), "submitted", now)
  call("ZADD", key("batches"), now, batch)
  call("SADD", key("open"), batch)
  tally("jobs:cached at submission", count(batch, "cached", 0))
  tally("jobs:failed", count(batch, "failed", 0))
  top_up(batch)
  close_if_done(batch)
  return true
end

function commands.claim()
  local job = load(given.job)
  if not job or job.stage ~= given.stage or job.epoch ~= given.epoch then return false end
  local claimed = job.token == given.token -- Our reply to an earlier call was lost.
  if not claimed and job.place ~= "line" and job.place ~= "outbox" then return false end
  if is_trial(job.id) then return claim_trial(job, claimed) end
  if not is_ours(job) then return false end
  call("HSETNX", key("building"), job.identity, job.id)
  if not claimed and call("HGET", key("building"), job.identity) ~= job.id then
    leave(job)
    job.place = BEHIND
    call("SADD", waiting_behind(job.identity), job.id)
    hurry_trials(call("HGET", key("building"), job.identity), job.batch)
  elseif not claimed and another_verifies(job) then
    job.verify_on = target_of(job)
    restart(job, 0)
  elseif claimed or fits(job) then
    apply("start", job)
    lease(job)
    if contains(ON_TARGET, stage_name(job)) and contains(given.targets, target_of(job)) then
      job.cpu = job.cpu or given.cpu
    end
  else
    restart(job, 1)
  end
  save(job)
  top_up(job.batch)
  return job.place == "lease" and work_of(job)
end

function commands.renew()
  return held() ~= nil and call("ZADD", key("leases"), now + LEASE_SECONDS, given.job) >= 0
end

-- Returns whether the chain is to go on.
function commands.commit()
  local job = held()
  if not job then return false end
  if is_trial(job.id) then
    tally("trials:" .. given.event.what)
    tally("trial seconds", given.event.seconds)
    finish_trial(job)
    return false
  end
  for name, value in pairs(given.changes) do job[name] = value end
  log(job, given.event)
  tally("stages:" .. given.event.what .. ":" .. given.event.stage)
  tally("seconds:" .. given.event.stage, given.event.seconds)
  if given.last then
    finish("succeed", job)
    top_up(job.batch)
    return false
  end
  apply("advance", job)
  to_line(job)
  return true
end

function commands.suspend()
  local job = held()
  if job then suspend(job, given.trials) end
  return job ~= nil
end

function commands.fail()
  local job = held()
  if job then record_interruption(job, given.event, given.failure) end
  return job ~= nil
end

function commands.release()
  local held_jobs = key("load:" .. given.worker)
  for job in listed(call("HKEYS", held_jobs), "HDEL", held_jobs) do
    if given.blame then
      lose_worker(job)
    else
      local note = "The worker was stopped."
      record_interruption(job, { what = "interrupted", worker = job.worker, note = note })
    end
  end
  return true
end

-- Act on the jobs that `given.indices` lists, and count those for which `act` returns true.
local function each_job(act, indices)
  local changed = 0
  for _, index in ipairs(indices or given.indices) do
    local job = load(given.batch .. "/" .. index)
    if job and act(job) then changed = changed + 1 end
  end
  return changed
end

-- Most of a large batch is backlog that has never been offered, and so is in no index and has no
-- events. Ending it in a few calls is five times as fast. Returns the other jobs' indices too.
local function cancel_untouched()
  local jobs, others, records, events = batch_key(given.batch, ":jobs"), {}, {}, {}
  local event = cjson.encode({ what = TRANSITIONS.cancel.event, time = now })
  for place, text in ipairs(call("HMGET", jobs, unpack(given.indices))) do
    local job, index = text and cjson.decode(text), given.indices[place]
    if job and job.place == "backlog" and job.epoch == 0 and change("cancel", job) then
      job.place = nil
      local last = #records
      records[last + 1], records[last + 2] = index, cjson.encode(job)
      events[last + 1], events[last + 2] = index, event
    elseif job and job.place then
      table.insert(others, index)
    end
  end
  local ended = #records / 2
  if ended > 0 then
    call("HSET", jobs, unpack(records))
    call("HSET", batch_key(given.batch, ":events"), unpack(events))
    count(given.batch, "queued", -ended)
    count(given.batch, "cancelled", ended)
    tally("jobs:cancelled", ended)
    close_if_done(given.batch)
  end
  return ended, others
end

function commands.cancel()
  if call("EXISTS", batch_key(given.batch)) == 0 then return 0 end
  local changed, others = cancel_untouched()
  changed = changed + each_job(function(job) return finish("cancel", job) end, others)
  if changed > 0 then top_up(given.batch) end
  return changed
end

-- Give jobs their identities under another compiler, and start the unfinished ones over in its
-- queues. None can be claimed until `adopted`, so a caller that dies can simply be repeated.
function commands.adopt()
  call("HSET", batch_key(given.batch), "queues", given.queues)
  return each_job(function(job)
    if job.state == "succeeded" then return end
    leave(job)
    stop_building(job)
    for name, value in pairs(given.changes[tostring(job.index)]) do job[name] = value end
    job.stage, job.last = 0, #job.stages - 1 -- An ended job's stage too must be on the list.
    if not apply("adopt", job) then return save(job) end
    to_backlog(job, "RPUSH")
    return true
  end)
end

function commands.adopted()
  call("HSET", batch_key(given.batch), "compiler", given.compiler)
  top_up(given.batch)
  return true
end

function commands.retry()
  local batch = given.batch
  local changed = each_job(function(job)
    if not apply("retry", job) then return end
    to_backlog(job, "RPUSH")
    return true
  end)
  if changed == 0 then return 0 end
  for _, part in ipairs(PARTS) do call("PERSIST", batch_key(batch, part)) end
  call("HDEL", batch_key(batch), "finished")
  call("ZREM", key("expiries"), batch)
  call("SREM", key("closed"), batch)
  call("SADD", key("open"), batch)
  top_up(batch)
  return changed
end

function commands.recover()
  if not call("SET", key("swept"), now, "NX", "PX", 1500) then return false end
  if leases_count() then
    reap_leases()
    reroute_unserved()
  end
  resend_lost()
  release_orphans()
  forget_expired()
  return true
end

-- Whoever called is told which chains to send. If it dies first, `resend_lost` notices.
local function empty_outbox()
  local chains = {}
  for job in due(key("outbox"), 256) do
    local queues = {}
    to_line(job)
    for stage = job.stage, job.last do table.insert(queues, queue_of(job, stage)) end
    table.insert(chains, {
      job = job.id, stage = job.stage, epoch = job.epoch,
      priority = priority_of(job), queues = queues,
    })
  end
  return chains
end

-- A full Redis refuses a script only at its first write, and never refuses DEL. These commands
-- take little room, and without them running stages would be lost and nothing could be cancelled.
local MAY_OVERFILL = { "renew", "commit", "suspend", "fail", "release", "cancel" }
if contains(MAY_OVERFILL, command) then call("DEL", key("nothing")) end

local result = commands[command]()
return cjson.encode({ result = result, chains = empty_outbox() })
