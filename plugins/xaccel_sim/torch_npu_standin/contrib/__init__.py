"""Stands in for `torch_npu.contrib`."""
