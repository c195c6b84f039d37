"""An OpenAI-compatible HTTP API and a web UI for one base model and its adapters."""
