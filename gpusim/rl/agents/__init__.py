"""Learning algorithms. Each learner advances one iteration at a time under the one training loop."""
