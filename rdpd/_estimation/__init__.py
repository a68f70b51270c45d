"""From a problem to a calibrated fit: initialize, screen, refit and calibrate."""
