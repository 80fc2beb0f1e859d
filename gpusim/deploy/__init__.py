"""This package runs a policy on a live fleet, and offers its decisions as a gauge."""
