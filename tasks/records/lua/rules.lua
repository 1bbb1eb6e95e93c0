-- Following the job rules. TRANSITIONS and RETRIES are the tables of ../rules.py.

-- Change the record in hand, and nothing in Redis. Returns the rule, if it allows that.
local function change(name, job)
  local rule = TRANSITIONS[name]
  if not contains(rule.before, job.state) or (rule.needs and job[rule.needs] == "") then return end
  job.state = rule.after
  if rule.new_attempt then job.attempts = job.attempts + 1 end
  if rule.stage then job.stage = rule.stage == "next" and job.stage + 1 or 0 end
  for _, field in ipairs(rule.clears or {}) do job[field] = nil end
  if rule.dates then job[rule.dates] = job[rule.dates] or now end
  return rule
end

-- Make a transition, with its batch's counts and its event. The caller then gives the job a place.
local function apply(name, job)
  local before, rule = job.state, change(name, job)
  if not rule then return false end
  count(job.batch, before, -1)
  count(job.batch, job.state, 1)
  if rule.event then
    local failure = job.error or { message = rule.note }
    log(job, { what = rule.event, stage = failure.stage, note = failure.message })
  end
  return true
end

local function finish(name, job)
  if not apply(name, job) then return false end
  leave(job)
  save(job)
  if job.state == "succeeded" and not job.built then count(job.batch, "cached", 1) end
  tally("jobs:" .. job.state)
  stop_building(job)
  close_if_done(job.batch)
  return true
end

local function retry_of(failure) return RETRIES[failure.kind] or NO_RETRY end

-- Count a failure against a job or a trial.
local function has_tries_left(failure, task)
  task.setbacks = task.setbacks or {}
  task.setbacks[failure.kind] = (task.setbacks[failure.kind] or 0) + 1
  if task.setbacks[failure.kind] >= retry_of(failure).tries then return false end
  tally("retries:" .. failure.kind)
  return true
end

local function give_up(failure, job)
  local retry = retry_of(failure)
  failure.message = string.gsub(retry.preface or "", "{tries}", retry.tries) .. failure.message
  job.error = failure
  finish("fail", job)
  top_up(job.batch)
end

-- Queue the job again, or end it if it has no tries left.
local function record_failure(failure, job)
  if not has_tries_left(failure, job) then return give_up(failure, job) end
  apply(retry_of(failure).transition, job)
  restart(job, retry_of(failure).pause or 0)
end
