"""Traffic and spot-capacity files, and the readers that parse them."""
