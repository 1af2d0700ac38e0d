"""Stands in for `torch_npu.dynamo`."""
