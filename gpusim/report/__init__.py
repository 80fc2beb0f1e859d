"""What a command leaves for people to read."""
