"""What each operation computes, in plain PyTorch. Every faster kernel is held to these.

The rules that all of them share:

- The caller allocates every output, and an operation returns nothing. An output given as None is not computed.
- Arithmetic is FP32, and each stored value is rounded once, to nearest unless the docstring says otherwise.
- A matrix may have any row stride. Scales may have any strides.
- Work proceeds in bounded slices, so running a definition on a large tensor does not exhaust memory.
- The result depends neither on the thread count nor on the run.
"""
