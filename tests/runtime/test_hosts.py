import os
import socket
from types import SimpleNamespace

from ftrain.runtime import rendezvous
from tests.support import on_each_rank
from tests.support.ranks import on_ranks


def test_hosts_agree_over_three_connections_each():
    found = on_ranks(8, on_each_rank.talk_and_count_connections)
    assert found == [((5, [7, 0], str(rank)), ZeroDivisionError, [3]) for rank in range(8)]


def test_gloo_listens_on_a_real_interface_where_the_hosts_name_leads_to_the_loopback(monkeypatch):
    addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "192.0.2.7", "ib0": "198.51.100.7"}
    interfaces = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in addresses.items()}
    monkeypatch.setattr(rendezvous.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(rendezvous, "_address_of", lambda name: "127.0.1.1")
    monkeypatch.setattr(rendezvous, "_address_towards", lambda name: addresses["ib0"])
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "first", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"})
    rendezvous.choose_interface()
    assert os.environ["GLOO_SOCKET_IFNAME"] == "ib0"
