"""Compiled code. `interfaces.pxd` states the contracts between the parts."""
