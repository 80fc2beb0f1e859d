"""The kernel compiler turns a pure function of clusters into one loop on the CPU or one launch on CUDA.

Clusters are independent, so one of them can run a whole step, or thousands of steps, without leaving its registers.

1. `tracing` records the torch operations of one call.
2. `lowering` rewrites them as a program for one cluster, in the scalar form of `ir` and `functions`.
3. `llvm_source` prints that program as vectors, and `cuda_source` as C++. `cpu` and `cuda` build and launch them.
4. `kernel` checks the result against the traced call, and runs it on whole batches.

`fusion` does the same for a network's update on the CPU, with `batch_sums` and `in_place`.
"""
