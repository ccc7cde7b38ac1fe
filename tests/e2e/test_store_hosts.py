"""The store on hosts with private disks, which are wiped, filled and made read-only."""

import json

import pytest

from support.hosts import Hosts
from support.stored_files import make_files, phases, read_files, upkeep, write_files

MEGABYTE = 1 << 20


@pytest.fixture
def hosts():
    with Hosts(3) as made:
        yield made


def cache_on(hosts, host):
    return hosts.path(host, hosts.local / "cache")


def launch(workspace, hosts, placement, names):
    return workspace.run(hosts.mpirun(placement, phases(workspace, names, cache=hosts.local / "cache")))


def seed_store(workspace, hosts, files):
    write_files(cache_on(hosts, "n1"), files)
    launch(workspace, hosts, ["n1"], "publish").expect(0)
    hosts.wipe("n1")


def test_wiped_and_shuffled_hosts_get_everything_from_one_read(workspace, hosts):
    expected = {}
    for number, host in enumerate(hosts.names):
        files = make_files(40, 100_000, seed=number)
        write_files(cache_on(hosts, host), files)
        expected |= files
    launch(workspace, hosts, hosts.names, "publish").expect(0)
    for host in hosts.names:
        hosts.wipe(host)

    launch(workspace, hosts, ["n3", "n1", "n1", "n2"], "restore").expect(0)
    assert all(read_files(cache_on(hosts, host)) == expected for host in hosts.names)
    figures = workspace.report()["restore"]
    (pack,) = workspace.store.rglob("*.pack")
    assert (figures["files"], figures["store_bytes_read"]) == (3 * len(expected), pack.stat().st_size)


def test_a_full_disk_fails_its_host_alone(workspace, hosts):
    files = make_files(8, MEGABYTE)
    seed_store(workspace, hosts, files)
    hosts.run("n2", "mount", "-o", "remount,size=2m", hosts.local)
    assert "No space left on device" in launch(workspace, hosts, hosts.names, "restore").expect(1).output
    assert workspace.culprits() == [1]
    assert read_files(cache_on(hosts, "n2")) == {}
    assert read_files(cache_on(hosts, "n3")) == files
    assert upkeep(workspace, "verify")["entries"] == len(files)


def test_a_full_store_is_a_clear_error_and_still_verifies(workspace, hosts):
    workspace.store.mkdir()
    hosts.run("n1", "mount", "-t", "tmpfs", "-o", "size=2m,mode=700", "store", workspace.store)
    seed_store(workspace, hosts, make_files(3, 1000))
    write_files(cache_on(hosts, "n2"), make_files(8, MEGABYTE, seed=1))
    output = launch(workspace, hosts, ["n1", "n2"], "publish").expect(1).output
    assert "No space left on device" in output
    assert "preheat cache trim" in output
    found = json.loads(hosts.run("n1", "preheat", "cache", "verify", "--store", workspace.store, "--json"))
    assert found["entries"] == 3
    assert not list(hosts.path("n1", workspace.store / "v1" / "incoming").iterdir())


def test_a_read_only_store_restores_and_says_that_it_could_not_publish(workspace, hosts):
    files = make_files(3, 1000)
    seed_store(workspace, hosts, files)
    hosts.run("n1", "mount", "--bind", "-o", "ro", workspace.store, workspace.store)
    own = make_files(1, 10, seed=1)
    write_files(cache_on(hosts, "n2"), own)
    assert "could not publish" in launch(workspace, hosts, ["n1", "n2"], "restore,publish").expect(0).output
    assert read_files(cache_on(hosts, "n2")) == files | own
    assert upkeep(workspace, "verify")["entries"] == len(files)
