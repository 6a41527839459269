"""Schedules turn groups into kernel IR, given a description of the hardware."""
