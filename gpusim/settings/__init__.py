"""Every setting, typed and checked. Nothing here imports torch, so bad input fails at once."""
