"""Location mixtures: their densities, the best-fitting one, and the Dirichlet-process posterior."""
