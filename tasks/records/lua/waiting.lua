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
      if job then add(queue_of(job), 1) end
    end
  end
  for _, batch in ipairs(call("SMEMBERS", key("open"))) do add(held_back(batch)) end
  return depths
end

return cjson.encode(queries[command]())
