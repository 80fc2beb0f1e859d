"""What rules, agents and the optimum have in common."""

from collections.abc import Callable

from torch import Tensor

from gpusim.sim.service import Observation

Policy = Callable[[Observation], Tensor]
"""A policy maps an observation to the GPUs that each cluster should add.

A policy with memory clears it where `obs["time_step"] == 0`. One that reads neither `obs["policy"]` nor
`obs["load_averages"]` may set `reads_features = False`, which spares the evaluator computing them.
"""
