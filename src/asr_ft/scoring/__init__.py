"""Metrics that compare hypothesis transcripts with their references."""
