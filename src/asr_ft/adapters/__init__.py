"""Build PEFT configs, and load, attach and merge saved adapters."""
