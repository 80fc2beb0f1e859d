"""Reinforcement learning: replay buffers, agents, the training loop and learned policies."""
