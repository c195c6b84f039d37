"""Training runs and sweeps: from a RunConfig to a run directory with weights, metrics and a report."""
