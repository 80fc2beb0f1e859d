"""Learning algorithms. The training loop advances each learner one iteration at a time."""
