"""One evaluator for rules, agents and the optimum, on arrivals that they all share."""
