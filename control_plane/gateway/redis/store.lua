-- Every operation on the shared state. Each has a hash and a sorted set, and goes by the server's clock.
local hash, index = KEYS[1], KEYS[2]
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local operations = {}

local function keep_for(seconds)
  for _, key in ipairs(KEYS) do
    if redis.call('PTTL', key) < seconds * 1000 then
      redis.call('PEXPIRE', key, math.ceil(seconds * 1000))
    end
  end
end

-- Leases: members of the sorted set, scored by when they expire.

local function live_leases()
  redis.call('ZREMRANGEBYSCORE', index, '-inf', now)
  return redis.call('ZCARD', index)
end

function operations.renew(lease_s, ...)
  for _, lease in ipairs({ ... }) do
    redis.call('ZADD', index, now + lease_s, lease)
  end
  keep_for(tonumber(lease_s))
  return 1
end

function operations.lock(lease_s, lease)
  if live_leases() > 0 and not redis.call('ZSCORE', index, lease) then
    return 0
  end
  return operations.renew(lease_s, lease)
end

function operations.unlock(lease)
  return redis.call('ZREM', index, lease)
end

-- Stores what a gateway says, and answers with what each other living one last said.
function operations.post(lease_s, gateway, content)
  redis.call('HSET', hash, gateway, content)
  operations.renew(lease_s, gateway)
  live_leases()
  local others = {}
  for _, other in ipairs(redis.call('HKEYS', hash)) do
    if not redis.call('ZSCORE', index, other) then
      redis.call('HDEL', hash, other)
    elseif other ~= gateway then
      table.insert(others, redis.call('HGET', hash, other))
    end
  end
  return others
end

-- Quotas: what has been spent drains evenly over a minute. A limit of 0 is none.

local function spend(limits, amounts)
  local elapsed = math.max(0, now - (redis.call('HGET', hash, 'at') or now))
  local spent = {}
  for kind, limit in ipairs(limits) do
    local before = math.max(0, (redis.call('HGET', hash, kind) or 0) - elapsed * limit / 60)
    spent[kind] = tonumber(limit) > 0 and math.max(0, before + amounts[kind]) or 0
  end
  redis.call('HSET', hash, 'at', tostring(now), 1, tostring(spent[1]), 2, tostring(spent[2]))
  keep_for(600)
  return spent
end

-- Answers with nothing, or with which limit is short and the seconds until it is not.
function operations.take(requests_limit, tokens_limit, most_concurrent, tokens, lease_s, lease)
  if tonumber(most_concurrent) > 0 and live_leases() >= tonumber(most_concurrent) then
    return { 3, '1' }
  end
  local limits, amounts = { requests_limit, tokens_limit }, { 1, tokens }
  for kind, spent in ipairs(spend(limits, { 0, 0 })) do
    local over = spent + amounts[kind] - limits[kind]
    if tonumber(limits[kind]) > 0 and over > 0 then
      return { kind, tostring(over / limits[kind] * 60) }
    end
  end
  spend(limits, amounts)
  operations.renew(lease_s, lease)
  return {}
end

function operations.settle(requests_limit, tokens_limit, requests, tokens, lease)
  spend({ requests_limit, tokens_limit }, { requests, tokens })
  return operations.unlock(lease)
end

-- The cache: answers in the hash, and their expiry in the sorted set. A clear begins a new epoch.

local function drop(key)
  redis.call('HINCRBY', hash, 'bytes', 0 - redis.call('HSTRLEN', hash, key))
  redis.call('HDEL', hash, key)
  redis.call('ZREM', index, key)
end

local function epoch()
  return redis.call('HGET', hash, 'epoch') or '0'
end

function operations.find(key)
  local is_fresh = tonumber(redis.call('ZSCORE', index, key) or 0) > now
  return { epoch(), is_fresh and redis.call('HGET', hash, key) or '' }
end

function operations.store(key, answer, found_in_epoch, ttl_s, most_bytes)
  if found_in_epoch ~= epoch() then
    return 0
  end
  drop(key)
  redis.call('HSET', hash, key, answer)
  redis.call('HINCRBY', hash, 'bytes', #answer)
  redis.call('ZADD', index, now + ttl_s, key)
  while true do
    local oldest = redis.call('ZRANGE', index, 0, 0, 'WITHSCORES')
    local fits = tonumber(redis.call('HGET', hash, 'bytes')) <= tonumber(most_bytes)
    if not oldest[1] or (fits and tonumber(oldest[2]) > now) then
      break
    end
    drop(oldest[1])
  end
  keep_for(ttl_s + 3600)
  return 1
end

-- A key is the model, the tenant and a digest, with line ends between. An empty name matches any.
function operations.clear(model, tenant)
  local cleared = 0
  for _, key in ipairs(redis.call('ZRANGE', index, 0, -1)) do
    local its_model, its_tenant = string.match(key, '^(.-)\n(.-)\n')
    if (model == '' or model == its_model) and (tenant == '' or tenant == its_tenant) then
      drop(key)
      cleared = cleared + 1
    end
  end
  redis.call('HINCRBY', hash, 'epoch', 1)
  keep_for(3600)
  return cleared
end

-- Documents: the one with the highest revision stays, and is the answer if it is newer than the caller's.

function operations.exchange(revision, document)
  local stored = tonumber(redis.call('HGET', hash, 'revision') or 0)
  if tonumber(revision) > stored and document ~= '' then
    redis.call('HSET', hash, 'revision', revision, 'document', document)
  end
  return stored > tonumber(revision) and { stored, redis.call('HGET', hash, 'document') } or { stored }
end

return operations[ARGV[1]](unpack(ARGV, 2))
