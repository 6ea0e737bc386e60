"""The GPU back end: Triton kernels, with cuBLAS for matrix products.

Every launch passes `enable_fp_fusion`, because Triton's default is changing and it warns if left to choose.
"""
