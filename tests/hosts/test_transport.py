"""The TCP transport's tree across two hosts, whose own names resolve to a loopback address."""

import subprocess
import sys

# Threads play this host's ranks. It prints their results, and then the addresses listened on.
PLAY = """
import socket, sys
from concurrent.futures import ThreadPoolExecutor
from xaccel.plugin import Cluster, host_ranks
ranks, hosts, create = range(int(sys.argv[1]), int(sys.argv[2])), [], socket.create_server
socket.create_server = lambda address, **how: hosts.append(address[0]) or create(address, **how)
def play(rank):
    return host_ranks(Cluster(rank, 20, 0, len(ranks), "node0", 29500)).any(rank == 19, False)
with ThreadPoolExecutor(len(ranks)) as pool:
    print(set(pool.map(play, ranks)), sorted(hosts))
"""


def test_a_parent_listens_where_its_children_on_another_host_can_reach_it(make_hosts):
    first, second = make_hosts(2)
    # Rank 1 is the parent of ranks 9 to 16, and rank 2 of the rest.
    main = first.start(sys.executable, "-c", PLAY, 0, 2, stdout=subprocess.PIPE, text=True)
    assert second.run(sys.executable, "-c", PLAY, 2, 20) == "{(True, False)} ['192.0.2.2']\n"
    assert main.communicate(timeout=240)[0] == "{(True, False)} ['', '192.0.2.1']\n"
