"""Sharded models, on FSDP2.

`setup` is `backend.shard`: it chooses the `units`, and has `filling` and `empty` give them values.
`model` runs the passes, in which `collective_order` keeps every rank's `collectives` in one order.
`steps` runs a runner's steps by them.
"""
