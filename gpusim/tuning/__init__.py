"""Choosing the settings of rules on the fit part."""
