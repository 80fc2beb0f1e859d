"""The readers and writers of all systems' files share this code."""
