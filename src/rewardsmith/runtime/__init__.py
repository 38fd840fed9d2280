"""Devices, precision, token budgets, CPU kernels, and a run's recorded settings."""
