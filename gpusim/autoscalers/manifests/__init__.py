"""The code that the readers and writers of all systems' files share."""
