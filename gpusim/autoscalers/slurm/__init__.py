"""Slurm's power saving."""
