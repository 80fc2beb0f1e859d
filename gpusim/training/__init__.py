"""The one training loop, and the choice of learner for it."""
