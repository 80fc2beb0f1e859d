"""This package reads a live fleet from a Prometheus. `client` and `queries` serve any command that does so."""
