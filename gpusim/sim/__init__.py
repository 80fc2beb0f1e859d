"""The simulator: services and supply, a pure step over them, and a thin stateful env."""
