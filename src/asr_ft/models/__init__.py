"""The model families, and their shared code: loading, adapters and the optimized loss."""
