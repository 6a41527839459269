"""Schedules for contractions: matrix products and convolutions."""
