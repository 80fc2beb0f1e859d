"""Model-based meta-policy optimisation (Clavera et al., 2018): a policy that one gradient step fits to any model."""
