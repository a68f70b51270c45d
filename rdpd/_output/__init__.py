"""Tables, plots and conversion to ArviZ."""
