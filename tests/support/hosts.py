"""Several hosts on one machine, made of Linux namespaces.

    with Hosts(2) as hosts:
        subprocess.run(hosts.mpirun(["n1", "n1", "n2"], ["preheat", "check"]))

The hosts n1..nN and a login host, head, are on one switch that has no route out. Each has its own name, /dev/shm,
temporary folder and disk. They share the rest of the file system, as a cluster shares its home folders.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

HEAD = "head"
INTERFACE = "fabric0"
LOGIN_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Keeps a host's namespaces alive until its input closes. Then it ends what still runs there, so that nothing is left
# even if the test itself was killed.
KEEPER = """
set -e
hostname "$1"
ip link set lo up
mount --bind "$2/names" /etc/hosts
for folder in /dev/shm "$2/local" "$2/tmp"; do mount -t tmpfs -o size=4g disk "$folder"; done
echo ready
read -r _ || true
for process in /proc/[0-9]*; do
    if [ "$process" != /proc/$$ ] && [ "$process/ns/net" -ef /proc/$$/ns/net ]; then
        kill -KILL "${process#/proc/}" 2>/dev/null || true
    fi
done
"""

# What mpirun uses for ssh. Like ssh, it starts from a login environment, and reports a lost host with status 255.
REMOTE_SHELL = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
keeper=$(cat {folder}/"$1".keeper) || exit 255
shift
nsenter --target "$keeper" --net --uts --ipc --mount env -i {login} bash -c "$*"
status=$?
exit $((status > 128 ? 255 : status))
"""


def require(*programs):
    """Skips the test unless it runs as root and has these programs."""
    if os.geteuid() != 0:
        raise unittest.SkipTest("needs root, to make hosts in network namespaces")
    if missing := [program for program in programs if not shutil.which(program, path=LOGIN_PATH)]:
        raise unittest.SkipTest(f"needs {', '.join(missing)}; .ci/run installs them")


class Hosts:
    """A context manager. `names` lists n1..nN; `local` and `temp` are private on each host, at the same path."""

    def __init__(self, count):
        self.names = [f"n{number}" for number in range(1, count + 1)]
        self._keepers = {}

    def __enter__(self):
        require("unshare", "nsenter", "ip", "tc")
        if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode != 0:
            raise unittest.SkipTest("this machine does not allow new namespaces")
        self.folder = Path(tempfile.mkdtemp(prefix="hosts-"))
        self.local = self.folder / "local"
        self.temp = self.folder / "tmp"
        self.environment = {
            "TMPDIR": str(self.temp),
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl_tcp_if_include": INTERFACE,
            "OMPI_MCA_oob_tcp_if_include": INTERFACE,
            "PRTE_MCA_prte_if_include": INTERFACE,
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for host in list(self._keepers):
            self._power_off(host)
        shutil.rmtree(self.folder, ignore_errors=True)

    def address(self, host):
        return "10.213.0.250" if host == HEAD else f"10.213.0.{self.names.index(host) + 1}"

    def command(self, host, argv):
        """The argv that runs `argv` on the host, as the same process, with the caller's folder and variables."""
        enter = ["nsenter", "--target", str(self._keepers[host].pid), "--net", "--uts", "--ipc", "--mount", "--wd=."]
        # The folder is opened before the host is entered, so it is looked up again there.
        again = ["sh", "-c", 'cd -P "$(pwd -P)" && exec "$@"', "sh"]
        return [*enter, "env", *_assignments(self.environment), *again, *map(str, argv)]

    def run(self, host, *argv):
        """Runs a command that must succeed on the host, and returns its output."""
        environment = {**os.environ, "PATH": f"{os.environ['PATH']}:{LOGIN_PATH}"}
        done = subprocess.run(self.command(host, argv), env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"{argv} failed on {host}: {done.stderr}"
        return done.stdout

    def mpirun(self, placement, argv):
        """The argv that starts a rank of `argv` on each host of `placement`, in that order.

        mpirun itself runs on rank 0's host. Ranks on that host inherit the caller's variables.
        The others get a login environment, as over ssh: not even the caller's PATH.
        """
        descriptor, hostfile = tempfile.mkstemp(prefix="placement-", dir=self.folder)
        with open(descriptor, "w") as file:
            file.writelines(f"{host}\n" for host in placement)
        # Open MPI 5 has other names for its launcher's options than 4.
        option, shell = ("--prtemca", "plm_ssh") if _open_mpi_release() >= 5 else ("--mca", "plm_rsh")
        launcher = ["mpirun", option, f"{shell}_agent", self.folder / "ssh"]
        launcher += [option, f"{shell}_no_tree_spawn", "1", "--bind-to", "none"]
        launcher += ["--hostfile", hostfile, "--map-by", "seq", "-n", len(placement)]
        return self.command(placement[0], [*launcher, shutil.which(argv[0]) or argv[0], *argv[1:]])

    def path(self, host, path):
        """Where the test can read and write what the host has at `path`."""
        return Path(f"/proc/{self._keepers[host].pid}/root") / Path(path).relative_to("/")

    def processes(self, host):
        """The ids of the live processes on the host."""
        keeper = self._keepers[host].pid
        network = os.readlink(f"/proc/{keeper}/ns/net")
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if int(entry.name) != keeper and os.readlink(entry / "ns/net") == network:
                    found.append(int(entry.name))
        return found

    def wipe(self, host):
        """Empties the host's disk and temporary folder."""
        self.run(host, "find", self.local, self.temp, "-mindepth", "1", "-delete")

    def cut_link(self, host):
        """Makes the switch drop all of the host's traffic. Neither side is told."""
        self.run(HEAD, "ip", "link", "set", f"port-{host}", "nomaster")

    def slow_link(self, host, rate):
        """Limits the host's traffic in each direction to a rate in tc's words, such as "100mbit"."""
        for side, device in ((host, INTERFACE), (HEAD, f"port-{host}")):
            shaper = ["tbf", "rate", rate, "burst", "32kb", "latency", "2s"]
            self.run(side, "tc", "qdisc", "replace", "dev", device, "root", *shaper)

    def restore_link(self, host):
        """Undoes cut_link and slow_link."""
        self.run(HEAD, "ip", "link", "set", f"port-{host}", "master", INTERFACE)
        for side, device in ((host, INTERFACE), (HEAD, f"port-{host}")):
            self.run(side, "sh", "-c", f"tc qdisc del dev {device} root 2>/dev/null || true")
        for each in self._keepers:
            self.run(each, "ip", "neigh", "flush", "all")

    def kill(self, host):
        """Ends every process on the host at once. Its disk and link stay, so it can be used again."""
        deadline = time.monotonic() + 30
        while victims := self.processes(host):
            assert time.monotonic() < deadline, f"processes {victims} on {host} do not die"
            # All stop before any dies, so that none of them can react to another's death.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for victim in victims:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(victim, number)
            time.sleep(0.02)

    def _build(self):
        self.local.mkdir()
        self.temp.mkdir()
        everyone = [HEAD, *self.names]
        names = "".join(f"{self.address(host)} {host}\n" for host in everyone)
        (self.folder / "names").write_text(f"127.0.0.1 localhost\n{names}")
        login = {"HOME": str(Path.home()), "PATH": LOGIN_PATH, **self.environment}
        shell = REMOTE_SHELL.format(folder=shlex.quote(str(self.folder)), login=shlex.join(_assignments(login)))
        (self.folder / "ssh").write_text(shell)
        (self.folder / "ssh").chmod(0o755)

        for host in everyone:
            self._power_on(host)
        self.run(HEAD, "ip", "link", "add", INTERFACE, "address", "02:00:00:00:00:fa", "type", "bridge")
        for host in self.names:
            port, peer = f"port-{host}", ["peer", "name", INTERFACE, "netns", self._keepers[host].pid]
            self.run(HEAD, "ip", "link", "add", port, "type", "veth", *peer)
            self.run(HEAD, "ip", "link", "set", port, "master", INTERFACE, "up")
        for host in everyone:
            self.run(host, "ip", "address", "add", f"{self.address(host)}/24", "dev", INTERFACE)
            self.run(host, "ip", "link", "set", INTERFACE, "up")

    def _power_on(self, host):
        keeper = subprocess.Popen(
            ["unshare", "--net", "--uts", "--ipc", "--mount", "bash", "-c", KEEPER, "keeper", host, self.folder],
            env={"PATH": LOGIN_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        with keeper.stdout:
            ready = keeper.stdout.readline() == b"ready\n"
        assert ready, f"host {host} did not start: status {keeper.wait()}"
        self._keepers[host] = keeper
        (self.folder / f"{host}.keeper").write_text(str(keeper.pid))

    def _power_off(self, host):
        self.kill(host)
        keeper = self._keepers.pop(host)
        keeper.stdin.close()
        keeper.wait()


def _open_mpi_release():
    return int(re.search(r"(\d+)\.\d", subprocess.check_output(["mpirun", "--version"], text=True))[1])


def _assignments(variables):
    return [f"{name}={value}" for name, value in variables.items()]
