"""The limit of a misspecified model's posterior and its rate of concentration, after Ramamoorthi, Sriram and Martin.

`project` finds the member f* of a model that is closest to the true distribution, and compares other densities with it.
`mass_outside` returns the posterior mass outside a ball around f* for given data, and `concentration` simulates that
mass as the sample size increases.
"""

from rdpd.misspec._concentration import concentration
from rdpd.misspec._concentration_result import Concentration
from rdpd.misspec._mass_outside import mass_outside
from rdpd.misspec._project import project
from rdpd.misspec._projection import Projection

__all__ = ["Concentration", "Projection", "concentration", "mass_outside", "project"]
