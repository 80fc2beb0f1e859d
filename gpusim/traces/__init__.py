"""This package reads files of traffic and of spot capacity, and holds what they contain."""
