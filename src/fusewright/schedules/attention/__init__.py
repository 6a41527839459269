"""Schedules for the chain product, softmax, product, which take rows of any length."""
