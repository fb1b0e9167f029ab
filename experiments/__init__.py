"""Measurements and reports. Each module directly in here is a command: python -m experiments.NAME."""
