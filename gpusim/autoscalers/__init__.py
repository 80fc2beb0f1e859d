"""These rule-based autoscalers are batched, so that every cluster can hold different settings.

Each system has a folder or a file with its rule, its search space, its manifests and one descriptor. `catalogue`,
`caveats`, `reading` and `writing` dispatch over the descriptors. `manifests` and `queries` hold the shared code.
"""
