"""Prior distributions: marginal, discrete and Gaussian."""
