"""Response families, each declared as a class around its compiled kernel."""
