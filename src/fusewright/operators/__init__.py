"""Operators as compositions of primitives, written once for all front ends."""
