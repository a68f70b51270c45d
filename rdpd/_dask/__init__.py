"""Models of Dask data: the in-memory model of a subsample, with every sum taken over all the partitions."""
