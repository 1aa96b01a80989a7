import pytest

from spmdplan.layout.cluster import Cluster, find_hardware
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost.timing import Links, matmul_seconds

H100 = find_hardware("h100")


def gb_per_second(kind, axis, hardware=H100, **sizes):
    strategy = Strategy.of(**sizes)
    return 10 / Links(Cluster(hardware, strategy.devices), strategy.sizes).seconds(kind, (axis,), 1e10, 0)


def test_a_group_runs_at_the_slowest_link_that_it_crosses():
    assert gb_per_second("all-gather", "tp", tp=8, dp=2) == pytest.approx(360 * 8 / 7)
    assert gb_per_second("all-gather", "dp", tp=8, dp=2) == pytest.approx(0.85 * 50 * 2)
    assert gb_per_second("all-reduce", "dp", tp=8, dp=2) == pytest.approx(0.85 * 50)
    assert gb_per_second("collective-permute", "pp", tp=8, pp=2) == pytest.approx(0.85 * 50)


def test_a_group_that_holds_whole_nodes_has_all_their_network_links():
    slow = H100.model_copy(update={"network_gbit": 100})
    assert gb_per_second("all-gather", "fsdp", slow, fsdp=32) == pytest.approx(0.85 * 8 * 12.5 * 4 / 3)


def test_a_group_that_straddles_two_nodes_crosses_the_network():
    assert gb_per_second("all-gather", "tp", tp=3, dp=8) < gb_per_second("all-gather", "tp", tp=3, dp=2) / 2


def test_a_thin_matmul_is_less_efficient_than_a_square_one_of_as_many_flops():
    cluster = Cluster(H100, 1)
    assert matmul_seconds(cluster, 2, 1, 2**21, 8, 4096) > 2 * matmul_seconds(cluster, 2, 1, 4096, 4096, 4096)


def test_a_pcie_node_gathers_at_its_measured_bus_bandwidth_and_exchanges_slower_still():
    card = find_hardware("rtx-5090")
    assert gb_per_second("all-gather", "tp", card, tp=8) * 7 / 8 == pytest.approx(28, rel=0.01)
    assert gb_per_second("all-to-all", "ep", card, ep=8) == pytest.approx(28 / 2, rel=0.01)
    assert gb_per_second("all-to-all", "ep", ep=8) == pytest.approx(360 * 8 / 7)


def test_a_pcie_card_reaches_the_network_no_faster_than_its_slot():
    card = find_hardware("l40s").model_copy(update={"network_gbit": 400})
    assert gb_per_second("collective-permute", "pp", card, tp=8, pp=2) == pytest.approx(32 * 0.44)


def test_only_neighbours_on_an_nvl_have_the_link_of_a_pair():
    card = find_hardware("h100-nvl")
    assert gb_per_second("all-reduce", "tp", card, tp=2, dp=4) == pytest.approx(240)
    assert gb_per_second("all-reduce", "dp", card, tp=2, dp=2) == pytest.approx(64 * 0.44)
    assert gb_per_second("all-gather", "tp", card, tp=4) == pytest.approx(64 * 0.44 * 4 / 3)


def test_a_gb200_group_stays_on_nvlink_across_the_hosts_of_a_rack():
    assert gb_per_second("all-gather", "ep", find_hardware("gb200"), ep=72, dp=2) == pytest.approx(720 * 72 / 71)
