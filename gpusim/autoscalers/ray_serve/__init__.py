"""Ray Serve's autoscaler."""
