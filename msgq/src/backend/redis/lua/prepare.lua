-- The part of a claim that must be atomic. The worker then reads new entries without a script.
local consumer, room, lapsed_after = ARGV[3], tonumber(ARGV[4]), ARGV[5]
local auto_setup, deletes, is_shared = ARGV[6] == '1', ARGV[7] == '1', ARGV[8] == '1'

begin_writing()
for _, member in ipairs(redis.call('ZRANGEBYSCORE', KEYS[DELAYED], '-inf', now, 'LIMIT', 0, 512)) do
    -- Our own members start with their priority and 32 digits that make them unique.
    if is_shared then
        redis.call('XADD', KEYS[1], '*', 'message', member)
    else
        redis.call('XADD', KEYS[(tonumber(member:sub(1, 1)) or 0) + 1], '*', 'message', member:sub(34))
    end
    redis.call('ZREM', KEYS[DELAYED], member)
end

local taken, filled, missing = {}, {}, 0
local function unread(stream)
    for _, about in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
        about = fields(about)
        if about.name == group then
            return #(redis.call('XRANGE', stream, '(' .. about['last-delivered-id'], '+', 'COUNT', room) or {})
        end
    end
    return 0
end

local counted = 0
local function take(priority, entries)
    for _, entry in ipairs(entries) do
        -- New entries of a higher priority go first, so room is left for them.
        while counted < #filled and room > 0 do
            counted = counted + 1
            room = room - unread(KEYS[filled[counted] + 1])
        end
        if room == 0 then return end
        local claimed = redis.call('XCLAIM', KEYS[priority + 1], group, consumer, 0, entry[1])[1]
        if claimed and claimed[2] then
            taken[#taken + 1], room = { priority, entry[2], claimed }, room - 1
        else
            redis.call('XACK', KEYS[priority + 1], group, entry[1])
            missing = missing + 1
        end
    end
end

for priority = 9, 0, -1 do
    local stream = KEYS[priority + 1]
    if priority == 0 or redis.call('XLEN', stream) > 0 then
        local released = pending(stream, '-', '+', room, RELEASED)
        if not released and priority == 0 and not auto_setup then
            return { err = 'SETUP the group does not exist; run `setup-transports`, or turn on `auto_setup`' }
        end
        -- Another group may have come since.
        local refusal = (not released or lapsed_after ~= '0') and set_up(stream, deletes)
        if refusal then return refusal end
        take(priority, released or {})
        if lapsed_after ~= '0' then
            take(priority, pending(stream, 'IDLE', lapsed_after, '-', '+', room))
            for _, other in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
                other = fields(other)
                if other.name:find('^msgq%-') and other.pending == 0 and other.idle > tonumber(lapsed_after) then
                    redis.call('XGROUP', 'DELCONSUMER', stream, group, other.name)
                end
            end
        end
        filled[#filled + 1] = priority
    end
end

if lifetime > 0 then redis.call('PEXPIRE', KEYS[1], lifetime) end
local next_due = redis.call('ZRANGE', KEYS[DELAYED], 0, 0, 'WITHSCORES')[2]
return { now, next_due and math.max(0, math.ceil(next_due - now)) or -1, missing, filled, taken }
