"""This package turns a trigger's PromQL or cron schedule into an expression over the simulated signals."""
