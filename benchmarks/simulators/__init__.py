"""Simulated data with known parameters.

Tests, benchmarks and studies iterate over these registries, so they include a new family or model automatically.
"""

from .families import CASES, Example, simulate_example
from .models import MODELS

__all__ = ["CASES", "MODELS", "Example", "simulate_example"]
