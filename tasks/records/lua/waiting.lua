-- Which jobs wait, and for what. The script is places.lua and this file, and it writes nothing.
--
-- A job whose lease is out counts as queued at once: only a worker sweeps, and none may be left.

local queries = {}

function queries.lapsed() return call("ZRANGE", key("leases"), "-inf", now, "BYSCORE") end

-- A backlog is too long to read, so its next job stands for all of it, and for the batch's twins.
local function held_back(batch)
  local header = call("HMGET", batch_key(batch), "queued", "offered", "queues")
  local head = call("LINDEX", batch_key(batch, ":backlog"), 0)
  local job = head and load(batch .. "/" .. head)
  local queue = job and queue_of(job, job.stage) or (header[3] or "") .. STAGES[0]
  return queue, (header[1] or 0) - (header[2] or 0)
end

function queries.depths()
  local depths = {}
  local function add(queue, jobs)
    if jobs > 0 then depths[queue] = (depths[queue] or 0) + jobs end
  end
  for _, line in ipairs(call("SMEMBERS", key("lines"))) do
    add(string.match(line, "^[^:]+"), call("ZCARD", key("line:" .. line)))
  end
  for _, ids in ipairs({ call("ZRANGE", key("outbox"), 0, -1), queries.lapsed() }) do
    for _, id in ipairs(ids) do
      local job = load(id)
      if job then add(queue_of(job, job.stage), 1) end
    end
  end
  for _, batch in ipairs(call("SMEMBERS", key("open"))) do add(held_back(batch)) end
  return depths
end

return cjson.encode(queries[command]())
