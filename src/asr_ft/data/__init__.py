"""The model-independent data pipeline: labels, validation, splitting, augmentation, feature caching and batching."""
