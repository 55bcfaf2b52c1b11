"""The rules that all nodes share. Pure: no torch, no I/O and no clock."""
