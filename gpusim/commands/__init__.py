"""What each command does, and the Python functions that offer the same work."""
