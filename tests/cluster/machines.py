"""Machines for the launcher to work on: each has its own network, processes, mounts and host name.

They reach one another over a bridge, and nothing else. The launcher runs `ray stop`, which ends every Ray
process that it can see, so each of its commands must run on one of these and never beside the tests.
"""

import importlib.util
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ADDRESSES = {"laptop": "192.0.2.1", "head": "192.0.2.2", "worker": "192.0.2.3"}  # reserved for examples
HOME = "/run/home"
PATIENCE = 900

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_UNSHARE = ["unshare", "--net", "--pid", "--mount", "--uts", "--fork", "--mount-proc", "--kill-child"]
_PROGRAMS = {
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "rsync": "rsync",
    "ip": "iproute2",
    "uptime": "procps",
    "unshare": "util-linux",
    "nsenter": "util-linux",
}
_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_NO_INDEX": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_OVERRIDE_RESOURCES": '{"CPU":1}',  # so two workers need both nodes
    # Any request for a cloud's metadata ends at a closed port of the machine itself.
    "http_proxy": "http://127.0.0.1:9",
    "https_proxy": "http://127.0.0.1:9",
    "no_proxy": ",".join(["localhost", "127.0.0.1", *ADDRESSES.values()]),
}


def missing(search_path=_SYSTEM_PATH):
    """What this computer lacks to be such machines, each with its remedy."""
    lacks = [
        f"{program}: install Debian's {package}"
        for program, package in _PROGRAMS.items()
        if not shutil.which(program, path=search_path)
    ]
    if not all(map(importlib.util.find_spec, ("aiohttp", "hatchling"))):
        lacks.append("cluster/requirements.txt: `make test-cluster` installs it")
    if os.geteuid() != 0:
        lacks.append("root: sshd and the namespaces need it")
    elif not lacks:
        probe = [*_UNSHARE, "sh", "-c", "ip link add lan type bridge && ip link add type veth"]
        tried = subprocess.run(probe, env={"PATH": search_path}, capture_output=True, text=True)
        if tried.returncode:
            lacks.append(f"namespaces with bridge and veth devices: {tried.stderr.strip()}")
    return lacks


class Machine:
    def __init__(self, name, folder, pid):
        self.name = name
        self.pid = pid
        self.home = folder / "home"
        self.tmp = folder / "tmp"

    def run(self, command, *, check=True):
        """Run a shell command in the home folder. `stdout` has both of its streams."""
        # A pipe would stay open in the ssh processes that the launcher leaves behind.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            status = self.start(command, log).wait(PATIENCE)
            log.seek(0)
            said = [line for line in log if "VINFO " not in line]  # the launcher logs every ssh option
        done = subprocess.CompletedProcess(command, status, "".join(said))
        assert not (check and status), f"{self.name}: `{command}` ended with {status}:\n{done.stdout}"
        return done

    def start(self, command, log):
        return subprocess.Popen(
            ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", "--uts"]  # noqa: RUF005
            + ["bash", "-c", f"cd; {command}"],
            env=_ENVIRONMENT | {"HOME": HOME, "PATH": f"{HOME}/manyarms-venv/bin:{_SYSTEM_PATH}"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def kill(self, script):
        """End this machine's one process that runs the script, as `kill -9` does."""
        found = []
        for process in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [process] if any(word.endswith(script) for word in process.cmdline()) else []
        (process,) = found
        process.kill()

    def programs(self):
        """The names of the machine's processes."""
        return set(self.run("ps -e -o comm=").stdout.split())


@contextmanager
def network(folder):
    """The machines by name. The key `~/.ssh/key` on the laptop logs in to each of them as root."""
    key = folder / "key"
    _make_key(key)
    with ExitStack() as stack:
        machines = {name: stack.enter_context(_booted(name, folder / name, key)) for name in ADDRESSES}
        laptop = machines["laptop"]
        shutil.copy(key, laptop.home / ".ssh" / "key")
        laptop.run("ip link add lan type bridge")
        for name, machine in machines.items():
            if machine is not laptop:
                cable = f"ip link add {name} master lan up type veth peer name lan netns {machine.pid}"
                joining = ["nsenter", f"--target={laptop.pid}", "--net", *cable.split()]
                subprocess.run(joining, env={"PATH": _SYSTEM_PATH}, check=True)
            machine.run(f"ip address add {ADDRESSES[name]}/24 dev lan && ip link set lan up")
        yield machines


@contextmanager
def _booted(name, folder, key):
    for part in ("home/.ssh", "tmp", "etc", "packages"):
        (folder / part).mkdir(parents=True)
    shutil.copy(key.with_suffix(".pub"), folder / "home/.ssh/authorized_keys")
    _write_etc(folder / "etc")
    _lend_packages(folder)
    boot = [*_UNSHARE, "bash", Path(__file__).with_name("boot.sh"), name, folder, folder.parent, ROOT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(boot, env={"PATH": _SYSTEM_PATH}, text=True, start_new_session=True, **pipes) as up:
        said = []
        while (line := up.stdout.readline()) != "up\n":
            assert line, f"{name} did not boot:\n{''.join(said)}"
            said.append(line)
        (first,) = psutil.Process(up.pid).children()
        yield Machine(name, folder, first.pid)


def _write_etc(etc):
    _make_key(etc / "host_key")
    sshd = pwd.getpwnam("sshd")
    variables = " ".join(shlex.quote(f"{name}={value}") for name, value in _ENVIRONMENT.items())
    files = {
        "hosts": ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in ADDRESSES.items())],
        "nsswitch.conf": ["passwd: files", "group: files", "hosts: files"],
        "passwd": [f"root:*:0:0::{HOME}:/bin/bash", f"sshd:*:{sshd.pw_uid}:{sshd.pw_gid}::/:/bin/false"],
        "shadow": [],
        "sshd_config": [
            "HostKey /run/etc/host_key",
            "AuthenticationMethods publickey",
            "UsePAM no",
            "StrictModes no",
            f"SetEnv {variables}",
        ],
    }
    for name, lines in files.items():
        (etc / name).write_text("".join(f"{line}\n" for line in lines))


def _lend_packages(folder):
    """No index can be reached, so the machine starts with a venv that has manyarms's dependencies.

    Python reads no `.pth` file in a lent folder, so an editable manyarms does not come with them.
    """
    target = folder / "home" / "manyarms-venv"
    venv.create(target, symlinks=True)
    lent = [
        path for path in dict.fromkeys(sys.path) if path.endswith("site-packages") and Path(path).is_dir()
    ]
    for index, path in enumerate(lent):
        (folder / "packages" / str(index)).symlink_to(path)
    (own,) = target.glob("lib/python*/site-packages")
    (own / "lent.pth").write_text("".join(f"/run/packages/{index}\n" for index in range(len(lent))))
    ray = target / "bin" / "ray"
    ray.write_text(f"#!{HOME}/manyarms-venv/bin/python\nfrom ray.scripts.scripts import main\nmain()\n")
    ray.chmod(0o755)


def _make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
