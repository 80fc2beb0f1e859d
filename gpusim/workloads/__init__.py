"""This package models demand, which is what arrives and when. Demand never depends on what a policy does."""
