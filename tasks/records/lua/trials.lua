-- Suspending a job until its trials have run. A trial's id is its key in the store, so the jobs
-- that want the same one share it. It runs for the first of its `waiters`, under that job's limits.

local function raise_priority(trial, batch)
  local priority = level_of(batch, trial.rank)
  if trial.place == "lease" or (trial.priority and trial.priority <= priority) then
    return save(trial)
  end
  trial.priority = priority
  restart(trial, trial.rank * 1e-6 - 1) -- Due at once, in the order in which the stage asked.
end

-- A job that waits behind an identical one waits for that one's trials too.
local function most_urgent_batch(job)
  local batch, behind = job.batch, waiting_behind(job.identity)
  for other in listed(call("SMEMBERS", behind), "SREM", behind) do
    if level_of(other.batch, 0) < level_of(batch, 0) then batch = other.batch end
  end
  return batch
end

local function hurry_trials(job_id, batch)
  local awaited = awaited_by({ id = job_id })
  for trial in listed(call("SMEMBERS", awaited), "SREM", awaited) do
    raise_priority(trial, batch)
  end
end

-- A job has one kind of CPU, which its search has settled. If no worker of that kind takes the tune
-- stage, those that searched run the tuning's trials too.
local function queue_for(wanted, job)
  local own, search = queue_of(job, job.stage, wanted.on), contains(job.stages or {}, "search")
  if not (wanted.on and search and stage_name(job) == "tune") or is_served(own) then return own end
  local searchers = queue_of(job, search - 1, wanted.on)
  return is_served(searchers) and searchers or own
end

local function ask_for(wanted, job, rank, batch)
  local trial = load(wanted.id)
  if not trial then
    trial = {
      id = wanted.id, stage = 0, last = 0, epoch = 0, waiters = {},
      queue = queue_for(wanted, job), target = target_of(job),
      memory = job.memory,
    }
    call("HSET", key("trial calls"), trial.id, wanted.call)
    if wanted.on then -- The worker that asks may be too new to have announced itself.
      call("SET", key("served:" .. trial.queue), job.worker, "NX", "EX", LEASE_SECONDS)
    end
  end
  table.insert(trial.waiters, job.id)
  call("SADD", awaited_by(job), trial.id)
  trial.rank = math.min(trial.rank or rank, rank)
  raise_priority(trial, batch)
end

local function suspend(job, trials)
  leave(job)
  job.place, job.suspended, job.awaits = "trials", now, #trials
  local batch = most_urgent_batch(job)
  for rank, wanted in ipairs(trials) do ask_for(wanted, job, rank - 1, batch) end
  count_trials(job, "trials_asked", #trials)
  save(job)
end

local function resume(job)
  local note = string.gsub(TRIALS_NOTE, "{count}", job.awaits)
  local seconds = math.floor(1000 * (now - job.suspended)) / 1000
  log(job, { what = "trials", stage = stage_name(job), seconds = seconds, note = note })
  apply("resume", job)
  restart(job, 0)
end

-- Yields the jobs that wait for a trial. It is safe to move them meanwhile.
local function waiters_of(trial) return listed(trial.waiters, "SREM", key("nothing")) end

local function finish_trial(trial)
  forget(trial)
  for job in waiters_of(trial) do
    call("SREM", awaited_by(job), trial.id)
    count_trials(job, "trials_done", 1)
    if call("EXISTS", awaited_by(job)) == 0 then resume(job) else save(job) end
  end
end

-- Run the trial again, or else let the failure fall on the job for which it ran.
local function record_trial_failure(failure, trial, job)
  local retry = retry_of(failure)
  local is_own = not TRANSITIONS[retry.transition].stage -- Or else an earlier stage is to blame.
  if not contains(trial.waiters, job.id) then return restart(trial, 0) end -- It was cancelled.
  if is_own and has_tries_left(failure, trial) then
    return restart(trial, retry.pause or 0)
  end
  trial.setbacks = nil -- Any other job gives it all its tries again.
  restart(trial, 0)
  if is_own then give_up(failure, job) else record_failure(failure, job) end
end

-- Record that a job's stage, or a trial, was cut short. With no failure, it is not to blame.
local function record_interruption(task, event, failure)
  local job = task
  if is_trial(task.id) then job = load(task.owner) end
  if not job then return restart(task, 0) end
  event.stage = event.stage or stage_name(job)
  log(job, event)
  if not failure then
    if job == task then apply("hand back", job) end
    return restart(task, 0)
  end
  failure.stage = failure.stage or event.stage
  if job == task then return record_failure(failure, job) end
  record_trial_failure(failure, task, job)
end

local function lose_worker(task)
  local hint = "It may be exhausting their memory. Set `limits: {memory: ...}` in the manifest."
  local event = { what = "interrupted", worker = task.worker, note = "The worker was lost." }
  record_interruption(task, event, { kind = "worker", message = "", hint = hint })
end

-- No worker is left that may run the trial, so its jobs look for another kind of CPU.
local function strand(trial)
  for job in waiters_of(trial) do
    local note = "No worker is left whose CPU can run its trials."
    local hint = "Keep a worker with such a CPU running, and retry the batch."
    record_interruption(job, { what = "interrupted", note = note },
      { kind = "cpu", message = note, hint = hint })
  end
  forget(trial)
end
