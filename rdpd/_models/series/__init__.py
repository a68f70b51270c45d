"""Models for dependent data: time series, Markov processes and diffusions."""
