"""Audits of scorers, environments and data. Each has a folder, and they share the rest."""
