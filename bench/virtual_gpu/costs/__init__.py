"""How long each kernel, collective and copy takes on a GPU model. Pure functions, with no torch."""
