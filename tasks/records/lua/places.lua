-- Where a job waits or runs. Redis runs each call alone, so a job is in just one place at a time:
--
--   backlog  its batch's list of jobs that Celery has not been given yet
--   outbox   a chain is to be sent for it, when its time comes
--   line     a message for its next stage is in one of Celery's lists
--   lease    a worker is running that stage
--   behind   it waits for an identical job that has started (stored as "twin")
--   trials   its stage is suspended until some trials have run, and it holds no slot
--
-- or it has ended. A trial goes through outbox, line and lease as a job of one stage would, and is
-- forgotten when it ends.
--
-- A message counts only if it names the job's present stage and epoch, and a worker's word only if
-- it holds the lease's token. All else is a duplicate, and is refused.

local PREFIX, command, given = ARGV[1], ARGV[2], cjson.decode(ARGV[3])

local LEASE_SECONDS = 10
local BEHIND = "twin"
-- How many of a batch's jobs wait in Celery's lists. A short queue lets batches take turns, and
-- makes a huge batch cheap to submit and to cancel.
local WINDOW = 64
local LEVELS = { high = 1, normal = 3, low = 5 }

local call = redis.call
local clock = call("TIME")
local now = clock[1] + math.floor(clock[2] / 1000) / 1000

local function key(name) return PREFIX .. name end
local function batch_key(batch, part) return PREFIX .. "batch:" .. batch .. (part or "") end
local function waiting_behind(identity) return key("twins:" .. identity) end
local function awaited_by(job) return key("awaited:" .. job.id) end
local PARTS = { "", ":specs", ":jobs", ":events", ":backlog" }

---------------------------------------------------------------------------------------------------
-- Records

local function is_trial(id) return not string.find(id, "/", 1, true) end

local function load(id)
  if is_trial(id) then
    local text = call("HGET", key("trials"), id)
    return text and cjson.decode(text) or nil
  end
  local batch, index = string.match(id, "^(.*)/(%d+)$")
  local text = batch and call("HGET", batch_key(batch, ":jobs"), index)
  if not text or call("HEXISTS", batch_key(batch), "queues") == 0 then return nil end
  local job = cjson.decode(text)
  job.batch, job.id = batch, id
  return job
end

local function save(job)
  if is_trial(job.id) then return call("HSET", key("trials"), job.id, cjson.encode(job)) end
  local batch, id = job.batch, job.id
  job.batch, job.id = nil, nil
  call("HSET", batch_key(batch, ":jobs"), job.index, cjson.encode(job))
  job.batch, job.id = batch, id
end

-- Yields the jobs that an index lists. One whose record was evicted, or deleted by hand, is struck
-- off with `remove`, so that it cannot hold up the others.
local function listed(ids, remove, index)
  local place = 0
  return function()
    while place < #ids do
      place = place + 1
      local job = load(ids[place])
      if job then return job end
      call(remove, index, ids[place])
    end
  end
end

local function due(index, most)
  return listed(call("ZRANGE", index, "-inf", now, "BYSCORE", "LIMIT", 0, most), "ZREM", index)
end

local function count(batch, name, by) return call("HINCRBY", batch_key(batch), name, by) end
local function tally(name, by) call("HINCRBYFLOAT", key("metrics"), name, by or 1) end

local function count_offered(job, by)
  if not is_trial(job.id) then count(job.batch, "offered", by) end
end

local function count_trials(job, name, by)
  job[name] = (job[name] or 0) + by
  count(job.batch, name, by)
end

local function log(job, event)
  event.time = now
  local events = batch_key(job.batch, ":events")
  local before = call("HGET", events, job.index)
  call("HSET", events, job.index, (before and before .. "," or "") .. cjson.encode(event))
end

local function contains(list, wanted)
  for place, item in ipairs(list) do
    if item == wanted then return place end
  end
end

local function stage_name(job, stage)
  return (job.stages or USUAL_STAGES)[(stage or job.stage) + 1]
end

-- The target that a worker's CPU must run, to run the job's model.
local function target_of(job) return job.built_for or job.target end

-- Spell a `Queue` of ../queues.py. Unless it is given, `on` is the job's own.
local function queue_of(job, stage, on)
  if is_trial(job.id) then return job.queue end
  local name = stage_name(job, stage)
  local queue = call("HGET", batch_key(job.batch), "queues") .. name
  for _, extra in ipairs(job.extras and job.extras[name] or {}) do queue = queue .. "+" .. extra end
  if on == nil then on = job.verify_on end
  return on and contains(ON_TARGET, name) and queue .. "." .. on or queue
end

local function is_for_some_cpus(queue) return string.find(queue, "^graphkiln%.[^.]+%.[^.]+%.") end

-- Whether a worker has lately offered to take from such a queue.
local function is_served(queue) return call("EXISTS", key("served:" .. queue)) == 1 end

-- A batch's first ten jobs go before its others, so that a small batch overtakes a large one of the
-- same priority. So do the first ten of the trials that a stage asks for at once.
local function level_of(batch, rank)
  return LEVELS[call("HGET", batch_key(batch), "priority")] + (rank < 10 and 0 or 1)
end

-- Jobs that have started come first. Their trials do not, or a search would hold up all else.
local function priority_of(job)
  if is_trial(job.id) then return job.priority end
  return job.started and 0 or level_of(job.batch, job.rank)
end

---------------------------------------------------------------------------------------------------
-- Moving a job

local leave

local function forget(trial)
  leave(trial)
  call("HDEL", key("trials"), trial.id)
  call("HDEL", key("trial calls"), trial.id)
end

-- A trial for which no job waits any longer is dropped, and its worker cannot renew the lease.
local function stop_awaiting(job)
  local awaited = call("SMEMBERS", awaited_by(job))
  for trial in listed(awaited, "SREM", awaited_by(job)) do
    table.remove(trial.waiters, contains(trial.waiters, job.id))
    if trial.waiters[1] then save(trial) else forget(trial) end
  end
  call("DEL", awaited_by(job))
  count_trials(job, "trials_asked", 0 - #awaited)
  job.suspended, job.awaits = nil, nil
end

function leave(job)
  if job.place == "outbox" then
    call("ZREM", key("outbox"), job.id)
    count_offered(job, -1)
  elseif job.place == "line" then
    call("ZREM", key("line:" .. job.line), job.id)
    count_offered(job, -1)
  elseif job.place == "trials" then
    stop_awaiting(job)
  elseif job.place == "lease" then
    call("ZREM", key("leases"), job.id)
    call("HDEL", key("load:" .. job.worker), job.id)
  elseif job.place == BEHIND then
    call("SREM", waiting_behind(job.identity), job.id)
  end
  job.place, job.line, job.token = nil, nil, nil
end

local function to_backlog(job, push)
  leave(job)
  job.place, job.epoch = "backlog", job.epoch + 1
  call(push, batch_key(job.batch, ":backlog"), job.index)
  save(job)
end

local function to_outbox(job, delay)
  leave(job)
  job.place = "outbox"
  call("ZADD", key("outbox"), now + delay, job.id)
  count_offered(job, 1)
  save(job)
end

-- Give the job a new chain, which shuts out the messages and the worker of the old one.
local function restart(job, delay)
  job.epoch = job.epoch + 1
  to_outbox(job, delay)
end

local function to_line(job)
  leave(job)
  local queue, priority = queue_of(job), priority_of(job)
  -- The line has the name that kombu gives its list.
  job.place, job.line = "line", priority == 0 and queue or queue .. ":" .. priority
  call("ZADD", key("line:" .. job.line), now, job.id)
  call("SADD", key("lines"), job.line)
  count_offered(job, 1)
  save(job)
end

local function top_up(batch)
  while count(batch, "offered", 0) < WINDOW do
    local index = call("LPOP", batch_key(batch, ":backlog"))
    if not index then return end
    local job = load(batch .. "/" .. index)
    if job and job.place == "backlog" then to_outbox(job, 0) end
  end
end

local function close_if_done(batch)
  if count(batch, "queued", 0) + count(batch, "running", 0) > 0 then return end
  if call("HSETNX", batch_key(batch), "finished", now) == 0 then return end
  call("DEL", batch_key(batch, ":backlog"))
  call("SREM", key("open"), batch)
  call("SADD", key("closed"), batch)
  local keep = call("HGET", batch_key(batch), "keep")
  for _, part in ipairs(PARTS) do call("EXPIRE", batch_key(batch, part), keep) end
  call("ZADD", key("expiries"), now + keep, batch)
end

local function release_waiting(identity)
  call("HDEL", key("building"), identity)
  local waiting = waiting_behind(identity)
  for job in listed(call("SMEMBERS", waiting), "SREM", waiting) do
    to_backlog(job, "LPUSH")
    top_up(job.batch)
  end
end

local function stop_building(job)
  if call("HGET", key("building"), job.identity) == job.id then release_waiting(job.identity) end
end
