"""The kernel compiler, which turns a pure function of clusters into one loop on the CPU or one launch on CUDA.

Clusters are independent, so one of them can run a whole step, or thousands of steps, without leaving its registers.

1. `tracing` records the torch operations of one call.
2. `lowering` rewrites them as a program for one cluster, in the scalar form of `ir` and `functions`.
3. `cpu` prints that program as LLVM vectors, and `cuda` prints it as C++ for NVRTC. Each builds and launches it.
4. `kernel` checks the result against the traced call, and runs it on whole batches.
"""
