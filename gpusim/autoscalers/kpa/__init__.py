"""Knative's Pod Autoscaler, which KServe uses too."""
