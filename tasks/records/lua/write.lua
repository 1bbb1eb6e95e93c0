-- Run the commands that ARGV[2] lists, even if Redis is full. It refuses a script only at its first
-- write, and never refuses DEL.

redis.call("DEL", ARGV[1] .. "nothing")
for _, words in ipairs(cjson.decode(ARGV[2])) do redis.call(unpack(words)) end
