"""Export a base model and its adapter as a standalone model directory."""
