-- Every change to a job. Redis runs each call alone, so a job is in exactly one place at a time:
--
--   backlog  its batch's list of jobs that Celery has not been given yet
--   outbox   a chain is to be sent for it, when its time comes
--   line     a message for its next stage is in one of Celery's lists
--   lease    a worker is running that stage
--   twin     it waits for an identical job that has started
--
-- or it has ended. A message counts only if it names the job's present stage and epoch, and a
-- worker's word only if it holds the lease's token. All else is a duplicate, and is refused.
--
-- The script that changes jobs is this file, sweep.lua and commands.lua, joined in that order.

local PREFIX, command, given = ARGV[1], ARGV[2], cjson.decode(ARGV[3])

local STAGES = { [0] = "check", "preprocess", "placement", "fusion", "build", "verify" }
local VERIFY = 5
local LEASE_SECONDS = 10
local MOST_LOST_WORKERS = 5
-- How many of a batch's jobs wait in Celery's lists. A short queue lets batches take turns, and
-- makes a huge batch cheap to submit and to cancel.
local WINDOW = 64
local LEVELS = { high = 1, normal = 3, low = 5 }

local call = redis.call
local clock = call("TIME")
local now = clock[1] + math.floor(clock[2] / 1000) / 1000

local function key(name) return PREFIX .. name end
local function batch_key(batch, part) return PREFIX .. "batch:" .. batch .. (part or "") end
local PARTS = { "", ":specs", ":jobs", ":events", ":backlog" }

---------------------------------------------------------------------------------------------------
-- Records

local function load(id)
  local batch, index = string.match(id, "^(.*)/(%d+)$")
  local text = batch and call("HGET", batch_key(batch, ":jobs"), index)
  if not text or call("HEXISTS", batch_key(batch), "queues") == 0 then return nil end
  local job = cjson.decode(text)
  job.batch, job.id = batch, id
  return job
end

local function save(job)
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

local function count(batch, name, step) return call("HINCRBY", batch_key(batch), name, step) end
local function tally(name, step) call("HINCRBYFLOAT", key("metrics"), name, step or 1) end

local function log(job, event)
  event.time = now
  local events = batch_key(job.batch, ":events")
  local before = call("HGET", events, job.index)
  call("HSET", events, job.index, (before and before .. "," or "") .. cjson.encode(event))
end

local function queue_of(job, stage)
  local queue = call("HGET", batch_key(job.batch), "queues") .. STAGES[stage]
  return (stage == VERIFY and job.verify_on) and queue .. "." .. job.verify_on or queue
end

-- Whether a worker whose CPU runs a target has lately offered to take from that target's queue.
local function is_served(queue) return call("EXISTS", key("served:" .. queue)) == 1 end

-- Jobs that have started come first. Then a batch's first ten jobs before its others, so that a
-- small batch overtakes a large one of the same priority.
local function priority_of(job)
  if job.started then return 0 end
  local level = LEVELS[call("HGET", batch_key(job.batch), "priority")]
  return level + (job.rank < 10 and 0 or 1)
end

---------------------------------------------------------------------------------------------------
-- Moving a job

local function leave(job)
  if job.place == "outbox" then
    call("ZREM", key("outbox"), job.id)
    count(job.batch, "offered", -1)
  elseif job.place == "line" then
    call("ZREM", key("line:" .. job.line), job.id)
    count(job.batch, "offered", -1)
  elseif job.place == "lease" then
    call("ZREM", key("leases"), job.id)
    call("HDEL", key("load:" .. job.worker), job.id)
  elseif job.place == "twin" then
    call("SREM", key("twins:" .. job.identity), job.id)
  end
  job.place, job.line, job.token = nil, nil, nil
end

local function set_state(job, state)
  if job.state == state then return end
  count(job.batch, job.state, -1)
  count(job.batch, state, 1)
  job.state = state
end

local function to_backlog(job, push)
  leave(job)
  set_state(job, "queued")
  job.place, job.epoch = "backlog", job.epoch + 1
  call(push, batch_key(job.batch, ":backlog"), job.index)
  save(job)
end

local function to_outbox(job, delay)
  leave(job)
  set_state(job, "queued")
  job.place = "outbox"
  call("ZADD", key("outbox"), now + delay, job.id)
  count(job.batch, "offered", 1)
  save(job)
end

-- Give the job a new chain, which shuts out the messages and the worker of the old one.
local function restart(job, delay)
  job.epoch = job.epoch + 1
  to_outbox(job, delay)
end

local function to_line(job)
  leave(job)
  set_state(job, "queued")
  local queue, priority = queue_of(job, job.stage), priority_of(job)
  job.place, job.line = "line", priority == 0 and queue or queue .. ":" .. priority -- As kombu does.
  call("ZADD", key("line:" .. job.line), now, job.id)
  call("SADD", key("lines"), job.line)
  count(job.batch, "offered", 1)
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

local function release_twins(identity)
  call("HDEL", key("building"), identity)
  local twins = key("twins:" .. identity)
  for twin in listed(call("SMEMBERS", twins), "SREM", twins) do
    to_backlog(twin, "LPUSH")
    top_up(twin.batch)
  end
end

local function stop_building(job)
  if call("HGET", key("building"), job.identity) == job.id then release_twins(job.identity) end
end

local function finish(job, state, failure)
  leave(job)
  set_state(job, state)
  job.error, job.finished = failure, now
  save(job)
  log(job, { what = state, stage = failure and failure.stage, note = failure and failure.message })
  if state == "succeeded" and not job.built then count(job.batch, "cached", 1) end
  tally("jobs:" .. state)
  stop_building(job)
  close_if_done(job.batch)
end

-- Try the job again, unless `failure.kind` has now stopped it `limit` times.
local function set_back(job, failure, limit, delay)
  job.setbacks = job.setbacks or {}
  job.setbacks[failure.kind] = (job.setbacks[failure.kind] or 0) + 1
  if job.setbacks[failure.kind] >= limit then
    finish(job, "failed", failure)
    return top_up(job.batch)
  end
  if failure.kind == "damage" then job.stage, job.output = 0, nil end
  job.attempts = job.attempts + 1
  tally("retries:" .. failure.kind)
  restart(job, delay)
end

local function interrupt(job, note)
  log(job, { what = "interrupted", stage = STAGES[job.stage], worker = job.worker, note = note })
end

local function lose_worker(job)
  interrupt(job, "The worker was lost.")
  set_back(job, {
    stage = STAGES[job.stage],
    kind = "worker",
    message = "Quarantined: " .. MOST_LOST_WORKERS .. " workers were lost while running this job.",
    hint = "It may be exhausting their memory. Set `limits: {memory: ...}` in the manifest.",
  }, MOST_LOST_WORKERS, 0)
end
