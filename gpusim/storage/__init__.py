"""This package stores run folders and the files in them. Importing it does not import torch."""
