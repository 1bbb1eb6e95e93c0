-- Read the jobs from ARGV[1] to ARGV[2], or with ARGV[3] only their highlights. The reply is two
-- JSON lists, of records and of specs: as many separate replies take ten times as long to parse.

local function read(key, indices)
  return indices[1] and redis.call("HMGET", key, unpack(indices)) or {}
end

local function as_list(texts) return texts[1] and "[" .. table.concat(texts, ",") .. "]" or "[]" end

-- Quotes within a text are escaped, so these patterns match only the record's own fields.
local reasons = {}
local function is_highlight(record)
  local state = string.match(record, '"state":"(%a+)"')
  local function text_of(name) return string.match(record, '"' .. name .. '":"(.-)"[,}]') or "" end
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
