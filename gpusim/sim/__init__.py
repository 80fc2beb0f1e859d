"""The simulator: parameters, state, a pure step, and a thin stateful env around them."""
