-- Read the jobs from ARGV[1] to ARGV[2], or with ARGV[3] only their highlights. The reply is two
-- JSON lists, of records and of specs: as many separate replies take ten times as long to parse.

local function read(key, indices)
  return indices[1] and redis.call("HMGET", key, unpack(indices)) or {}
end

local function as_list(texts) return texts[1] and "[" .. table.concat(texts, ",") .. "]" or "[]" end

-- Patterns are faster than decoding, and quotes within a text are escaped. But a plan's keys are the
-- user's names of nodes, which a pattern would take for the record's own fields.
local function reader_of(record)
  local fields = string.find(record, '"plan":', 1, true) and cjson.decode(record)
  return function(name)
    if fields then return string.sub(cjson.encode(fields[name] or ""), 2, -2) end
    return string.match(record, '"' .. name .. '":"(.-)"[,}]') or ""
  end
end

local reasons = {}
local function is_highlight(record)
  local text_of = reader_of(record)
  local state = text_of("state")
  local reason = state == "succeeded" and text_of("unverified") .. text_of("unmeasured") or ""
  local is_new = reason ~= "" and not reasons[reason]
  reasons[reason] = true
  return state == "failed" or state == "running" or is_new
end

local all, indices, records = {}, {}, {}
for index = ARGV[1], ARGV[2] do table.insert(all, string.format("%d", index)) end
for place, record in ipairs(read(KEYS[1], all)) do
  if record and (not ARGV[3] or is_highlight(record)) then
    table.insert(indices, all[place])
    table.insert(records, record)
  end
end
return { as_list(records), as_list(read(KEYS[2], indices)) }
