"""Four giant stars reverse the slope of an ordinary regression, but not that of the robust one."""

import pandas as pd

import rdpd

stars = rdpd.datasets.stars()
model = rdpd.Regression(stars[["log_temperature"]], stars["log_light"])
ordinary = model.sample(alpha=0, rng=0)
robust = model.sample(rng=0)

columns = ["mean", "2.5%", "97.5%"]
table = {"ordinary (alpha=0)": ordinary.summary()[columns], "robust (alpha=0.5)": robust.summary()[columns]}
print("Light against temperature for 47 stars in the cluster CYG OB1\n")
print(pd.concat(table, axis=1).round(2).to_string())
print("\nStars that the robust fit flags:")
print(stars.assign(weight=robust.weights.round(3))[robust.outliers()].to_string())
