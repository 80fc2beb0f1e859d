"""Errors, files, text, progress bars and plug-ins, which every other package may use."""
