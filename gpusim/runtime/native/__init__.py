"""On the CPU, a pure function of clusters as one native loop.

Clusters are independent, so a small tile of them can run a whole step, or thousands of steps, without leaving the
cache. The function is traced on one tile (`lowering`), wrapped in loops over tiles and steps (`source`), built with
the system's C++ compiler (`library`), and called on whole batches (`kernel`).

torch.compile serves CUDA and everything else. On the CPU it would take ten times as long to build such a loop.
"""
