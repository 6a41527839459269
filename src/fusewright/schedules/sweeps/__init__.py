"""Schedules for everything but contractions: maps, reductions, scans, scatters and sorts."""
