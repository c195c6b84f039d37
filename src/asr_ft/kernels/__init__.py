"""Faster equivalents of upstream layers and losses."""
