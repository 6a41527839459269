"""Fusion cuts a graph into groups, and links groups into chains: one kernel each."""
