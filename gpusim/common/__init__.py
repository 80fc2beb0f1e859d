"""This package holds the errors, files, text, progress bars and plug-ins that every other package may use."""

__version__ = "0.1.0"
