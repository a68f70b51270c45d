"""Data, model specifications, likelihoods and sampling targets."""
