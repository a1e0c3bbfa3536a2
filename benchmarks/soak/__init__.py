"""A soak test on a tiny model: `python -m benchmarks.soak`.

Clients send valid, invalid and abandoned requests, and read responses too slowly, while workers are killed, suspended
and reloaded. Some reloads are followed by a burst that overloads the cold workers. The test fails unless each client
that waited received its own response once, the log and the metrics agree with the clients, and no resource leaked.
"""
