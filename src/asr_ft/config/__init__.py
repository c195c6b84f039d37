"""The typed schema of a run config, its composition with Hydra, and its serialization."""
