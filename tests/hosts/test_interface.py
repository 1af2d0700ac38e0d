"""The interface that gloo is given, on networks that are less plain than two hosts on a switch."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="gloo is torch's")

# By its path, since its package would import torch. Rank 1 has put its address in the store.
CHOOSE = """
import json, os, runpy, sys
from xaccel.plugin import Cluster
choose = runpy.run_path(sys.argv[1])["choose_for_gloo"]
class Store(dict):
    def set(self, key, value): self[key] = value.encode()
    def get(self, key): return dict.get(self, key, other.encode())
for address, other, chosen in json.loads(sys.argv[2]):
    os.environ["GLOO_SOCKET_IFNAME"] = chosen
    choose(Cluster(0, 2, 0, None, address, 29500), Store())
    print(os.environ["GLOO_SOCKET_IFNAME"])
"""
CASES = {  # Rank 0's address, the other rank's if it is elsewhere, and the user's choice.
    ("192.0.2.9", "none", ""): "eth0",
    ("198.51.100.9", "none", ""): "ib0",
    ("198.51.100.200", "none", ""): "ib0",  # By its second address.
    ("2001:db8::9", "none", ""): "ib0",
    ("192.0.2.9", "none", "ib0"): "ib0",
    ("node0", "198.51.100.9", ""): "ib0",
    ("198.51.100.1", "192.0.2.9", ""): "eth0",
    ("node0", "none", ""): "lo",
    ("192.0.2.1", "none", ""): "",  # Every machine has that address.
    ("203.0.113.9", "none", ""): "",  # No route.
}


def test_gloo_gets_the_interface_that_leads_to_the_other_machines(make_hosts):
    (host,) = make_hosts(1)
    host.ip("link add name ib0 up type bridge")
    for address in ("198.51.100.1/25", "198.51.100.129/25"):
        host.ip(f"address add {address} dev ib0")
    cases = {case: name for case, name in CASES.items() if ":" not in case[0]}
    if os.path.exists("/proc/net/if_inet6"):
        host.ip("address add 2001:db8::1/64 dev ib0 nodad")
        cases = CASES
    package = Path(importlib.util.find_spec("xaccel_torch").origin).parent
    script = package / "distributed" / "interface.py"
    chosen = host.run(sys.executable, "-c", CHOOSE, script, json.dumps(list(cases)))
    assert dict(zip(cases, chosen.splitlines())) == cases


OWN_ADDRESS = """
import os, runpy, sys
from xaccel.plugin import Cluster
own_address = runpy.run_path(sys.argv[1])["own_address"]
for chosen, on_this_machine in (("eth0", 1), ("ib0,eth0", 1), ("ib0", 2)):
    os.environ["GLOO_SOCKET_IFNAME"] = chosen
    print(own_address(Cluster(0, 2, 0, on_this_machine, "192.0.2.1", 29500)))
"""


def test_flags_travel_on_gloos_interface_or_on_one_machine_on_loopback(make_hosts):
    (host,) = make_hosts(1)
    host.ip("link add name ib0 up type bridge")
    host.ip("address add 198.51.100.1/25 dev ib0")
    package = Path(importlib.util.find_spec("xaccel_torch").origin).parent
    found = host.run(sys.executable, "-c", OWN_ADDRESS, package / "distributed" / "interface.py")
    assert found.split() == ["192.0.2.1", "198.51.100.1", "127.0.0.1"]
