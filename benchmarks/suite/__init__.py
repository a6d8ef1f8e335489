"""The comparison that ``python -m benchmarks`` runs."""
