"""What a trigger measures: from PromQL or a cron schedule to an expression over the simulated signals."""
