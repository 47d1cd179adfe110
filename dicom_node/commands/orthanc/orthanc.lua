-- This script forwards each endoscopic or photographic image to the node, and tries again if that is down.
-- An image carries a mark in its metadata until the node has it, so that a restart of Orthanc loses none.

local MODALITY = '/modalities/scopenode'
local MARK_NUMBER = '11112' -- Orthanc leaves the numbers from 1024 on to its users.
local MARK = '/metadata/' .. MARK_NUMBER
local BATCH = 100
local MAX_REFUSALS = 3
local CHANGES_READ_AT_START = 100000
local PAUSE_SECONDS = 2

local waiting = {} -- These instances are sent next.
local refusals = {} -- The node has refused each of these instances so often while it was up.
local parked = {} -- These were refused too often. They are tried again whenever a study becomes stable.
local job = nil -- One job at a time sends the instances in `sending`.
local sending = {}
local failed_at = 0 -- The node was last found to be down at this time.

local function is_marked(instance)
  local names = RestApiGet('/instances/' .. instance .. '/metadata')
  return names ~= nil and names:find('"' .. MARK_NUMBER .. '"', 1, true) ~= nil
end

local function send_next()
  if job then return end
  sending = {}
  while #waiting > 0 and #sending < BATCH do
    -- An instance that may be at fault goes alone, so that it holds up no other.
    local is_suspect = refusals[waiting[1]] ~= nil
    if is_suspect and #sending > 0 then break end
    local instance = table.remove(waiting, 1)
    if is_marked(instance) then -- Otherwise it has been sent or deleted meanwhile.
      table.insert(sending, instance)
      if is_suspect then break end
    end
  end
  if #sending == 0 then return end
  local answer = RestApiPost(MODALITY .. '/store', DumpJson({ Resources = sending, Synchronous = false }, true))
  if answer then
    job = ParseJson(answer).ID
  else
    for _, instance in ipairs(sending) do table.insert(parked, instance) end
  end
end

function OnStoredInstance(instance, tags, metadata, origin)
  if tags.Modality == 'ES' or tags.Modality == 'XC' then
    RestApiPut('/instances/' .. instance .. MARK, 'waiting')
    table.insert(waiting, instance)
  end
  if math.abs(os.time() - failed_at) >= PAUSE_SECONDS then send_next() end
end

function OnJobSuccess(id)
  if id ~= job then return end
  job = nil
  for _, instance in ipairs(sending) do
    RestApiDelete('/instances/' .. instance .. MARK)
    refusals[instance] = nil
  end
  send_next()
end

function OnJobFailure(id)
  if id ~= job then return end
  job = nil
  local is_up = RestApiPost(MODALITY .. '/echo', '{ "Timeout": 1 }') ~= nil
  for _, instance in ipairs(sending) do
    if is_up then refusals[instance] = (refusals[instance] or 0) + 1 end
    table.insert((refusals[instance] or 0) >= MAX_REFUSALS and parked or waiting, instance)
  end
  -- The script must not sleep and try again: Orthanc would answer no HTTP request meanwhile, and never stop.
  if is_up then send_next() else failed_at = os.time() end
end

function OnStableStudy(study, tags, metadata)
  for _, instance in ipairs(parked) do table.insert(waiting, instance) end
  parked = {}
  send_next()
end

-- Orthanc calls this every LuaHeartBeatPeriod seconds, from version 1.11.1 on.
function OnHeartBeat()
  send_next()
end

function Initialize()
  local last = ParseJson(RestApiGet('/changes?last')).Last
  local page = { Last = math.max(last - CHANGES_READ_AT_START, 0) }
  repeat
    page = ParseJson(RestApiGet(string.format('/changes?limit=100&since=%d', page.Last)))
    for _, change in ipairs(page.Changes) do
      if change.ChangeType == 'UpdatedMetadata' and change.ResourceType == 'Instance' and is_marked(change.ID) then
        table.insert(waiting, change.ID)
      end
    end
  until page.Done
  send_next()
end
