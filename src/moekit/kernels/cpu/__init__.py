"""The experts as native CPU code, compiled at run time by llvmlite. It needs no Triton.

`language.py` is the notation that the kernels are written in, and `pipeline.py` is where to start.
"""
