"""Error statistics that merge in order, and the workers that gather them."""
