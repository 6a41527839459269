"""The kernel IR: typed, per-thread code with short vectors, which every target prints."""
