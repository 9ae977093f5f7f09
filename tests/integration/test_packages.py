"""Every way of installing gives an agent that works. Nothing is installed on the machine itself."""

import ast
import asyncio
import functools
import hashlib
import http.server
import json
import platform
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import rattler
import yaml

from tests.lab import programs
from tests.lab.agent import Allocscope, Scrape
from tests.lab.consul import Consul
from tests.lab.nomad import Cluster
from tests.lab.prometheus import Prometheus
from tests.lab.sandbox import CHECKOUT
from tests.lab.service import Service
from tests.lab.support import Unavailable, eventually, wait_for
from tests.lab.tls import Certificates

KERNEL_PROBES = {"consul", "fsync", "procscan", "usage"}
ENABLED = "etc/systemd/system/multi-user.target.wants/allocscope.service"
SETTINGS = "etc/allocscope/allocscope.env"
IMPORT_EVERYTHING = """
import importlib, pkgutil, allocscope
for module in pkgutil.walk_packages(allocscope.__path__, "allocscope."):
    if not module.name.startswith(("allocscope.report.", "allocscope.__main__")):
        importlib.import_module(module.name)
import ssl
print(ssl.get_default_verify_paths().openssl_capath)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make(*arguments):
    tools = ["--assume-old=package-tools", f"PACKAGE_VENV={sys.prefix}"]
    return run("make", "--file=packaging/packaging.mk", *tools, *arguments, cwd=CHECKOUT)


def only(directory, pattern):
    (path,) = directory.glob(pattern)
    return path


def files(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_symlink() or not path.is_dir()}


def assert_probes_up(scrape):
    assert {probe for probe, up in scrape.by("probe_up", "probe").items() if up} >= KERNEL_PROBES
    assert scrape.sum("node_cpu_seconds_total") > 0


def mapped_files(pid):
    return set(re.findall(r" (/\S+)$", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE))


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    programs.system("rpmbuild")
    directory = tmp_path_factory.mktemp("packages")
    make("package", f"PACKAGE_DIR={directory}")
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def unpacked(packages):
    run("dpkg-deb", "--extract", only(packages, "*.deb"), packages / "root")
    return packages / "root"


def test_both_packages_hold_the_same_files_with_dashboards_and_rules(packages, unpacked):
    listing = run("rpm", "-qp", "--queryformat=[%{FILEMODES:perms} %{FILENAMES}\n]", only(packages, "*.rpm"))
    entries = [line.split(" /", 1) for line in listing.splitlines()]
    assert {name for mode, name in entries if mode[0] != "d"} == files(unpacked) | {SETTINGS}
    assert {mode for mode, _ in entries} <= {"drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--", "lrwxrwxrwx"}
    dashboards = {name for name in files(CHECKOUT / "dashboards") if name.endswith((".json", ".yaml"))}
    assert "prometheus/alerts.yaml" in dashboards
    assert dashboards <= files(unpacked / "usr/share/allocscope")
    assert all(path.stat().st_size < 25e6 for path in packages.glob("allocscope*"))
    # Nomad refuses to unpack more files than this.
    assert len(files(unpacked / "usr/lib/allocscope")) < 4096


def test_dpkg_has_no_file_to_ask_about_in_an_upgrade(packages):
    run("dpkg-deb", "--control", only(packages, "*.deb"), packages / "control")
    assert files(packages / "control") == {"control", "postinst", "prerm", "postrm"}


def test_the_runtime_has_every_module_that_the_commands_import(unpacked):
    python = unpacked / "usr/lib/allocscope/bin/python3"
    assert run(python, "-IB", "-c", IMPORT_EVERYTHING) == "/usr/lib/allocscope/ssl/certs\n"
    assert "usage: allocscope" in run(python, "-IB", unpacked / "usr/lib/allocscope/bin/allocscope", "--help")


def test_the_runtime_has_every_standard_name_that_the_code_uses(unpacked):
    """It is built against old headers, which leaves holes in `os` and `socket`."""
    home = unpacked / "usr/lib/allocscope"
    used = set()
    for source in home.glob("lib/*/site-packages/allocscope/**/*.py"):
        nodes = list(ast.walk(ast.parse(source.read_text())))
        modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        for node in nodes:
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
                used.add((node.value.id, node.attr))
    used = [pair for pair in used if pair[0] in sys.stdlib_module_names]
    assert ("os", "eventfd") in used
    missing = f"print([pair for pair in {used} if not hasattr(__import__(pair[0]), pair[1])])"
    assert run(home / "bin/python3", "-IB", "-c", missing) == "[]\n"


@pytest.mark.parametrize("terminal", ["xterm-256color", "tmux-256color", "screen", "xterm-kitty", "linux"])
def test_the_runtime_knows_the_usual_terminals(unpacked, terminal):
    home = unpacked / "usr/lib/allocscope"
    code = "import curses; curses.setupterm(); print(curses.tigetnum('colors'))"
    environment = {"TERM": terminal, "TERMINFO": str(home / "share/terminfo")}
    assert int(run(home / "bin/python3", "-IB", "-c", code, env=environment)) >= 8


def test_the_unit_is_valid_and_confined(unpacked):
    analyze, unit = programs.system("systemd-analyze"), unpacked / "usr/lib/systemd/system/allocscope.service"
    run(analyze, "security", "--offline=true", "--threshold=25", unit)
    verified = subprocess.run([analyze, "verify", "--man=no", unit], capture_output=True, text=True)
    complaints = [line for line in verified.stderr.splitlines() if "allocscope" in line]
    assert [line for line in complaints if "is not executable" not in line] == []


def test_the_agent_runs_on_the_glibc_of_rhel_9_with_no_library_of_this_host(lab, packages, unpacked):
    if run("dpkg-deb", "--field", only(packages, "*.deb"), "Depends").split()[2].rstrip("),") > "2.34":
        pytest.xfail("this host's libbpf needs a newer glibc")
    machine = {"x86_64": "64"}.get(platform.machine(), "aarch64")
    specs = [f"sysroot_linux-{machine} 2.34.*", "libgcc"]
    records = asyncio.run(
        rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    )
    rhel = lab.directory / "rhel"
    asyncio.run(rattler.install(records, rhel, show_progress=False))
    glibc = only(rhel, "*/sysroot/lib64")
    loader = [only(glibc, "ld-linux-*"), "--inhibit-cache", "--library-path", f"{glibc}:{rhel}/lib"]
    python = [*loader, unpacked / "usr/lib/allocscope/bin/python3", "-IB"]
    assert run(*python, "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))") == "glibc 2.34\n"
    run(*python, "-c", IMPORT_EVERYTHING)

    tls, config = Certificates(lab.make_directory("tls")), lab.directory / "web.yml"
    config.write_text(f"tls_server_config: {{cert_file: {tls.cert}, key_file: {tls.key}}}")
    argv = [*python, unpacked / "usr/lib/allocscope/bin/allocscope", "run", f"--web.config.file={config}"]
    lab.take_machine_lock()
    agent = Service(lab, "allocscope", argv).start()
    page = agent.wait_for(lambda: lab.http("https://127.0.0.1:14646/metrics", tls=tls.context), "a scrape")
    assert_probes_up(Scrape(page.decode()))
    libraries = {path for path in mapped_files(agent.pid) if ".so" in path}
    assert str(unpacked / "usr/lib/allocscope/lib/libbpf.so.1") in libraries
    assert {path for path in libraries if not path.startswith((str(unpacked), str(rhel)))} == set()


def run_system_job(lab, cluster, packages, **variables):
    """Returns the id of its allocation, once that runs."""
    archive = only(packages, "*.tar.gz")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=packages)
    with lab.network():
        web = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=web.serve_forever, daemon=True).start()
    lab.on_close(web.server_close)
    lab.on_close(web.shutdown)
    variables["archive"] = f"http://127.0.0.1:{web.server_port}/{archive.name}"
    variables["sha256"] = hashlib.sha256(archive.read_bytes()).hexdigest()
    submit = [programs.nomad(cluster.version), "job", "run", "-detach"]
    submit += [f"-var={name}={value}" for name, value in variables.items()]
    lab.run([*submit, CHECKOUT / "packaging/allocscope.nomad.hcl"], env=cluster.environment())
    (alloc_id,) = cluster.wait(cluster.get("/v1/job/allocscope"))
    wait_for(lambda: lab.http("http://127.0.0.1:14646/-/healthy"), "the agent")
    return alloc_id


def test_the_system_job_runs_in_any_node_pool_with_a_token_and_mutual_tls(lab, packages):
    pool = 'client { node_pool = "gpu" }'
    cluster = Cluster(lab, drivers=("raw_exec",), client_config=pool, acl=True, tls=True)
    token = cluster.create_token((CHECKOUT / "systemd/allocscope.policy.hcl").read_text())
    cluster.post("/v1/var/nomad/jobs/allocscope", {"Items": {"token": token}})
    settings = {name: value for name, value in cluster.environment().items() if name != "NOMAD_TOKEN"}
    alloc_id = run_system_job(
        lab,
        cluster,
        packages,
        service_provider="nomad",
        environment=json.dumps(settings),
        token_variable="nomad/jobs/allocscope",
    )
    (service,) = wait_for(lambda: cluster.get("/v1/service/allocscope"), "the service")
    assert (service["Address"], service["Port"]) == ("127.0.0.1", 14646)
    assert token not in json.dumps(cluster.get("/v1/job/allocscope"))

    def it_measures_itself_and_reaches_nomad():
        scrape = Scrape(lab.http("http://127.0.0.1:14646/metrics").decode())
        assert_probes_up(scrape)
        # Only the API tells of the servers.
        assert scrape.sum("servers") == 1, cluster.output(alloc_id, "allocscope", "stderr")
        assert scrape.sum("cpu_seconds_total", role="task", alloc_id=alloc_id, task="allocscope") > 0

    eventually(it_measures_itself_and_reaches_nomad, timeout=45)
    assert list(lab.inside(cluster.alloc_dir / alloc_id / "alloc/data/history").iterdir())


@pytest.mark.slow
def test_prometheus_discovers_the_system_job_in_consul(lab, packages, monkeypatch):
    Consul(lab)
    # Later releases place no service on the packaged Consul.
    run_system_job(lab, Cluster(lab, "1.6.3", drivers=("raw_exec",)), packages)
    sample = yaml.safe_load((CHECKOUT / "dashboards/prometheus/scrape-consul.yaml").read_text())
    # Debian builds Prometheus without Consul discovery.
    monkeypatch.setattr(programs, "prometheus", lambda: programs.from_conda("prometheus", "2.34.0"))
    prometheus = Prometheus(lab, sample["scrape_configs"])
    wait_for(lambda: prometheus.query("allocscope_build_info"), "Prometheus to find the agent")


def test_make_install_and_uninstall(lab):
    root = lab.make_directory("a root")
    home = lab.make_directory("prefix")
    staged = root / home.relative_to("/")
    lab.make_directory(staged / "bin").chmod(0o2775)
    (staged / "bin/other").touch()
    (root / SETTINGS).parent.mkdir(parents=True)
    (root / SETTINGS).write_text("MINE=1\n")
    before = files(root)

    make("install", f"DESTDIR={root}", f"PREFIX={home}")
    assert (
        f"ExecStart={home}/bin/allocscope run"
        in (staged / "lib/systemd/system/allocscope.service").read_text()
    )
    assert (staged / "bin").stat().st_mode & 0o7777 == 0o2775
    (home / "lib").symlink_to(staged / "lib")
    (home / "sitecustomize.py").write_text("import os; os._exit(9)")
    hostile = {"PYTHONPATH": str(home), "PYTHONMALLOC": "debug"}
    with Allocscope(lab, program=staged / "bin/allocscope", env=hostile) as agent:
        assert Path(f"/proc/{agent.pid}/comm").read_text() == "allocscope\n"
        assert "PYTHONMALLOC=malloc" in Path(f"/proc/{agent.pid}/environ").read_text().split("\0")
        assert_probes_up(agent.scrape())

    make("uninstall", f"DESTDIR={root}", f"PREFIX={home}")
    assert files(root) == before
    assert (root / SETTINGS).read_text() == "MINE=1\n"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_gives_an_agent_that_runs_outside_the_checkout(lab, source):
    if source == "wheel":
        # By way of the source archive, so that it is known to be complete too.
        run(sys.executable, "-m", "build", "--outdir", lab.directory, CHECKOUT)
        wanted = only(lab.directory, "*.whl")
    elif (CHECKOUT / ".git").exists():
        wanted = f"git+file://{CHECKOUT}"
    else:
        raise Unavailable("this is not a git checkout")
    venv = lab.directory / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile", wanted)
    location = lab.run([venv / "bin/python", "-c", "import allocscope; print(allocscope.__file__)"]).stdout
    assert location.startswith(str(venv))
    agent = Allocscope(lab, program=venv / "bin/allocscope")
    assert_probes_up(agent.scrape())
    assert agent.stop() == 0


def build_deb_whose_settings_are_a_conffile(tree, path):
    """As those of 0.1.0 are."""
    for name, text in {
        "DEBIAN/control": "Package: allocscope\nVersion: 0.1.0\nArchitecture: all\n",
        "DEBIAN/conffiles": f"/{SETTINGS}\n",
        SETTINGS: "# Another template.\n",
    }.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text)
    run("dpkg-deb", "--build", tree, path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "install", "remove"),
    [("*.deb", "dpkg --install", "dpkg --purge"), ("*.rpm", "rpm --upgrade --nodeps", "rpm --erase")],
    ids=["deb", "rpm"],
)
def test_install_upgrade_and_removal_in_a_chroot(lab, packages, pattern, install, remove):
    root = lab.directory / "root"
    sources = Path("/etc/apt/sources.list.d").glob("debian.sources")
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    run(programs.system("mmdebstrap"), "--variant=essential", "--include=systemd,rpm", suite, root, *sources)
    make("package", f"PACKAGE_DIR={root}/new", "PACKAGE_RELEASE=2")
    shutil.copy(only(packages, pattern), root)
    first, second = only(root, pattern).name, only(root, f"new/{pattern}").relative_to(root)

    def inside(script):
        command = f"mount -t proc proc /proc; {script}"
        return lab.run(["unshare", "--mount", "chroot", root, "sh", "-ec", command]).stdout

    assert not inside("ls /usr/bin/python3* /usr/lib/*/libbpf* 2>/dev/null || true")
    assert "allocscope 0" in inside(f"{install} {first}; allocscope --version")
    assert (root / ENABLED).is_symlink()
    assert (root / SETTINGS).read_text() == (CHECKOUT / "systemd/allocscope.env").read_text()
    (root / SETTINGS).write_text("MINE=1\n")
    inside(f"systemctl disable allocscope; {install} {second}; allocscope --version")
    assert (root / SETTINGS).read_text() == "MINE=1\n"
    assert not (root / ENABLED).is_symlink()
    if pattern == "*.deb":
        inside("mkdir -p /var/lib/private/allocscope; ln -s private/allocscope /var/lib/allocscope")
        inside("touch /var/lib/allocscope/1.allocscope")
    inside(f"systemctl enable allocscope; {remove} allocscope")
    left = inside("find /etc /usr /var -name '*allocscope*' ! -type d").split()
    assert left == ([f"/{SETTINGS}.rpmsave"] if pattern == "*.rpm" else [])
    assert not (root / "usr/lib/allocscope").exists()
    if pattern == "*.deb":
        build_deb_whose_settings_are_a_conffile(lab.directory / "older", root / "older.deb")
        inside(f"{install} older.deb; echo MINE=2 >/{SETTINGS}; {install} {second} </dev/null")
        assert (root / SETTINGS).read_text() == "MINE=2\n"
        inside(f"{remove} allocscope")
        assert not (root / SETTINGS).parent.exists()
