"""The recipe of the `pretrained` policy. `python -m pretraining FOLDER` runs it."""
