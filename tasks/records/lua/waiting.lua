-- Which jobs wait, and for what. This writes nothing.
--
-- A job whose lease is out counts as queued at once: only a worker reaps, and none may be left.

local queries = {}

function queries.lapsed() return call("ZRANGE", key("leases"), "-inf", now, "BYSCORE") end

-- A backlog is too long to read, so its next job stands for all that the batch has not offered.
local function held_back(batch)
  local header = call("HMGET", batch_key(batch), "queued", "offered", "queues")
  local head = call("LINDEX", batch_key(batch, ":backlog"), 0)
  local job = head and load(batch .. "/" .. head)
  local queue = job and queue_of(job) or (header[3] or "") .. USUAL_STAGES[1]
  return queue, (header[1] or 0) - (header[2] or 0)
end

-- Count the queued tasks, and those of `others`, by the name that `name_of(queue, task)` gives.
local function count_by(name_of, others)
  local counts = {}
  local function add(queue, tasks, one)
    local name = name_of(queue, one)
    if tasks > 0 then counts[name] = (counts[name] or 0) + tasks end
  end
  for _, line in ipairs(call("SMEMBERS", key("lines"))) do
    local first = call("ZRANGE", key("line:" .. line), 0, 0)[1]
    add(string.match(line, "^[^:]+"), call("ZCARD", key("line:" .. line)), first and load(first))
  end
  for _, ids in ipairs({ call("ZRANGE", key("outbox"), 0, -1), others }) do
    for _, id in ipairs(ids) do
      local job = load(id)
      if job then add(queue_of(job), 1, job) end
    end
  end
  for _, batch in ipairs(call("SMEMBERS", key("open"))) do add(held_back(batch)) end
  return counts
end

function queries.depths()
  return count_by(function(queue) return queue end, queries.lapsed())
end

function queries.backlog()
  local function needed_by(queue, task)
    return task and is_for_some_cpus(queue) and target_of(task) or "any"
  end
  return count_by(needed_by, call("ZRANGE", key("leases"), 0, -1))
end

return cjson.encode(queries[command]())
