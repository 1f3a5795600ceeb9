"""Devices, processes, signals, streams and CUDA graphs."""
