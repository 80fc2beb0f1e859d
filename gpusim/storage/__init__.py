"""Run folders and the files in them. Importing this package does not import torch."""
