"""From a traced source to a running model: plans, their memory, the cache, and variants for changing sizes."""
