"""Transcription and speech synthesis with a base model and optional adapters."""
