"""What a GPU's kernels need around upstream's lowering to NVVM."""
