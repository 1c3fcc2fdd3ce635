-- Ends `report.lua`, for the last node that a round waited for.

advance('')
save('fleet', fleet)
return 1
