-- Ends or renews claims on one stream, and returns the ids that are no longer the consumer's.
-- With no consumer, it acts on entries that nobody holds.
local stream, consumer, removal = KEYS[ARGV[3] + 1], ARGV[4], ARGV[5]

-- Whether the stream starts with `first`, and everything from there to `last` has been acknowledged.
local function is_spent_head(first, last)
    local head, waiting = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1], pending(stream, '-', last, 1)
    return head and head[1] == first and #waiting == 0
end

-- The ids are in order. Cutting off the head of a stream costs far less than deleting its entries.
local function remove(ids, from, to)
    local were_all_pending = redis.call('XACK', stream, group, unpack(ids, from, to)) > to - from
    if removal == 'keep' then return end
    -- Among the last few, a neighbour may still be running.
    local cut = to - 16
    if removal == 'trim' and were_all_pending and cut > from + 16 and is_spent_head(ids[from], ids[cut]) then
        redis.call('XTRIM', stream, 'MINID', ids[cut])
        from = cut
    end
    redis.call('XDEL', stream, unpack(ids, from, to))
end

-- Nobody can have taken over claims as young as these, and acknowledging them twice does no harm.
if now < tonumber(ARGV[8]) and #ARGV == ARGV[9] + 11 then
    remove(ARGV, 10, #ARGV - 2)
    return {}
end

begin_writing()
local lost, owned, at = {}, {}, 9

if consumer ~= '' then
    for _, entry in ipairs(pending(stream, ARGV[6], ARGV[7], 1000000, consumer) or {}) do owned[entry[1]] = true end
end

local function is_owned(id)
    if consumer ~= '' then return owned[id] end
    local holder = (pending(stream, id, id, 1) or {})[1]
    return (not holder or holder[2] == RELEASED) and #redis.call('XRANGE', stream, id, id) > 0
end

-- Reads a count and that many ids.
local function owned_ids()
    local ids = {}
    for index = at + 1, at + ARGV[at] do
        local list = is_owned(ARGV[index]) and ids or lost
        list[#list + 1] = ARGV[index]
    end
    at = at + ARGV[at] + 1
    return ids
end

local function hand_to(holder, ids, idle)
    if #ids == 0 then return end
    local command = { 'XCLAIM', stream, group, holder, 0, unpack(ids) }
    for _, word in ipairs({ 'IDLE', idle, 'JUSTID' }) do command[#command + 1] = word end
    redis.call(unpack(command))
end

local removed, released, renewed = owned_ids(), owned_ids(), owned_ids()
for index = at, #ARGV, 7 do
    if is_owned(ARGV[index]) then store(ARGV[index + 1] * 12, unpack(ARGV, index + 2, index + 6)) end
end
if #removed > 0 then remove(removed, 1, #removed) end
-- It looks long idle, so that a PHP worker may take it too.
hand_to(RELEASED, released, 30 * 86400000)
if #released > 0 then wake(0) end
hand_to(consumer, renewed, 0)
return lost
