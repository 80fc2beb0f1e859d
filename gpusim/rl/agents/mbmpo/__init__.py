"""Model-based meta-policy optimisation (Clavera et al., 2018) learns a policy that one step adapts to any model."""
