"""Every setting, typed and checked. Nothing here imports torch, so bad input fails at once.

A comment that starts with `#:`, beside or above a field, is its entry in the reference. Run `make docs` after a change.
"""
