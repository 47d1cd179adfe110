-- Forwards each endoscopic or photographic image to the node as it arrives.
function OnStoredInstance(instance, tags, metadata, origin)
  if tags.Modality == 'ES' or tags.Modality == 'XC' then
    SendToModality(instance, 'scopenode')
  end
end
