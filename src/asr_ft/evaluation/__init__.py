"""Compare a fine-tuned model with its base model, and write the report."""
