"""Stands in for torchair. A build of torch_npu without this package compiles nothing."""
