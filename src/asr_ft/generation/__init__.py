"""The generation engine: continuous batching of token generation for any model family."""
