"""One exporter for each backend. The backend table imports each on first use."""
