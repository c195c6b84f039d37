"""Devices, process groups, CUDA graphs and patches of upstream code."""
