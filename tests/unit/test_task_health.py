"""The readers and the arithmetic behind a task's memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.attribution.ledger import Ledger
from allocscope.attribution.levels import Levels
from allocscope.exporter.render import render_ledger
from allocscope.kernel.cgroupfs import UNIFIED, Hierarchies, MemoryUse, parse_memory_stat, read_memory_use
from allocscope.kernel.layouts.usage import ADDRESS_SPACE_SIZE, Headcount
from allocscope.model import metrics
from allocscope.model.owner import Job, Owner
from allocscope.nomad.task_cgroup import own_cgroup
from allocscope.signals.cgroups import TaskMemory
from allocscope.signals.shared_pages import SharedPages
from tests.lab.agent import Scrape

MB = 1 << 20
ALLOC, OTHER = "0a1b2c3d-0000-4000-8000-000000000001", "ffffffff-0000-4000-8000-000000000002"
CONTAINER, NOMADS_CONTAINER = "ab" * 32, "cd" * 32
LISTS = ("inactive_anon", "active_anon", "unevictable", "inactive_file", "active_file")


@given(st.fixed_dictionaries(dict.fromkeys((*LISTS, "anon", "shmem"), st.integers(0, 2**50))), st.randoms())
def test_both_versions_of_memory_stat_say_the_same(figures, random):
    def text(entries):
        lines = [f"{name} {value}\n" for name, value in entries.items()]
        random.shuffle(lines)
        return "".join(["first 1\n", *lines]).encode()

    v1 = {f"total_{'rss' if name == 'anon' else name}": value for name, value in figures.items()}
    # The lines without the prefix leave nested cgroups out.
    use = parse_memory_stat(text(v1 | dict.fromkeys((*LISTS, "rss", "shmem", "total_rss_huge"), 7)))
    assert use == parse_memory_stat(text(figures | {"anon_thp": 7, "slab_reclaimable": 7, "zswapped": 7}))
    assert use.unreclaimable + use.cache == sum(figures[name] for name in LISTS)
    assert (
        parse_memory_stat(text(figures | {"sock": 5, "pagetables": 6})).unreclaimable
        == use.unreclaimable + 11
    )


@given(st.binary())
def test_what_is_no_memory_stat_gives_no_figure(text):
    assert parse_memory_stat(text) is None


def test_a_cgroup_that_has_gone_gives_no_figure(tmp_path):
    assert read_memory_use(f"{tmp_path}/gone") is None


@pytest.mark.parametrize(
    ("own", "below", "has_executor"),
    [
        (f"/nomad/{ALLOC}.web.v2", "", True),
        (f"/nomad/{OTHER}", "", True),
        (f"/nomad.slice/share.slice/{ALLOC}.web.v2.scope", "/init.scope", True),
        (f"/nomad.slice/share.slice/{ALLOC}.web.v2.scope", "", False),
        (f"/docker/{NOMADS_CONTAINER}/nomad/{ALLOC}.web.v2", "", True),
        (f"/nomad/web.v2-{ALLOC}", "", False),
        (f"/docker/{NOMADS_CONTAINER}/docker/{CONTAINER}", "", False),
        (f"/system.slice/docker-{CONTAINER}.scope", "/init.scope", False),
        (f"/nomad.slice/libpod-{CONTAINER}.scope/container", "/init.scope", False),
        (None, "/", True),
        (None, "/nomad", True),
        (None, "/system.slice/nomad.service", True),
        (None, f"/docker/{NOMADS_CONTAINER}", True),
        (None, f"/nomad/{ALLOC}.sibling", True),
        (None, f"/nomad/{OTHER}.web.v2", True),
        (None, "/user.slice/user-1000.slice/user@1000.service", False),
    ],
)
def test_a_shared_cgroup_is_never_a_tasks_own(own, below, has_executor):
    assert own_cgroup((own or "") + below, ALLOC, "web.v2", has_executor=has_executor) == own


def hierarchies(directory, v1_mounts, v2_controllers, membership):
    mounts = [f"1 1 0:1 / /cg/{names} rw shared:1 - cgroup cgroup rw,{names}" for names in v1_mounts]
    mounts += [f"1 1 0:1 / {directory} rw - cgroup2 cgroup2 rw", "1 1 0:1 /part /x rw - cgroup none memory"]
    for name, text in ("self/mountinfo", "\n".join(mounts) + "\n"), ("7/cgroup", membership):
        (directory / name).parent.mkdir()
        (directory / name).write_text(text)
    (directory / "cgroup.controllers").write_text(v2_controllers)
    return Hierarchies(str(directory))


def test_cgroup_v1_with_the_memory_controller_off(tmp_path):
    found = hierarchies(tmp_path, ["cpu,cpuacct"], "", "3:memory:/m\n2:cpu,cpuacct:/a:b\n0::/../outside\n")
    assert not found.is_v2 and "memory" not in found.mounts
    assert found.paths_of(7) == {"cpu": "/a:b", "cpuacct": "/a:b"}
    assert found.paths_of(8) == {}


def test_cgroup_v2(tmp_path):
    found = hierarchies(tmp_path, [], "cpu memory\n", "0::/a\n")
    assert found.is_v2 and found.mounts["memory"] == str(tmp_path)
    assert found.paths_of(7) == dict.fromkeys((UNIFIED, "cpu", "memory"), "/a")


def test_a_peak_leaves_out_cache_and_fades():
    memory = TaskMemory()

    def peak_after(unreclaimable, cache, watermark):
        use = MemoryUse(unreclaimable, cache, 0, 0, 0) if unreclaimable else None
        memory.observe(use, unreclaimable + cache, watermark)
        return memory.values(unreclaimable + cache, 1000)[-1]

    assert peak_after(10, 500, watermark=510) == 10
    assert peak_after(10, 500, watermark=600) == 100
    assert peak_after(300, 0, watermark=600) == peak_after(20, 0, watermark=600) == 300
    memory.age()
    assert peak_after(20, 0, watermark=600) == 300
    memory.age()
    assert peak_after(20, 0, watermark=600) == 20
    assert peak_after(0, 5, watermark=1000) == 995, "killed at its limit, between two looks"
    memory.age()
    memory.age()
    assert memory.values(5, 1000) == (None,) * 6


@pytest.mark.parametrize(
    ("v1_mounts", "v2_controllers", "charge_file"),
    [([], "memory", "memory.current"), (["memory"], "cpu", "memory.usage_in_bytes")],
)
@pytest.mark.parametrize(
    ("held", "charge"),
    [(80, 110), (10, 40), (40, 50), (None, None)],
    ids=["still-held", "freed", "being-freed", "cgroup-gone"],
)
def test_a_spike_that_ends_during_a_reading_is_kept(
    tmp_path, v1_mounts, v2_controllers, charge_file, held, charge
):
    """The probe saw 80 held, beside 20 of cache and 10 of the kernel's that it can drop."""
    found, memory = hierarchies(tmp_path, v1_mounts, v2_controllers, ""), TaskMemory()
    memory.observe(MemoryUse(10, 20, 0, 10, 0), usage=40, watermark=40)
    if held:
        stat = f"anon {held}\nshmem 0\nactive_anon {held}\nactive_file 20\ninactive_file 0\n"
        (tmp_path / "memory.stat").write_text(stat)
        (tmp_path / charge_file).write_text(f"{charge}\n")
    memory.read(found, str(tmp_path), usage=110, watermark=110)
    assert memory.peak == 80


def test_a_measured_zero_is_served_and_what_has_ended_is_not():
    ledger = Ledger()
    ledger.place({ALLOC: Job("default", "shop", "web"), OTHER: Job("default", "shop", "web")})
    levels = Levels(ledger, [metrics.MEMORY_ANON])
    first, second = (ledger.account(Owner("task", alloc_id, "main")) for alloc_id in (ALLOC, OTHER))

    def served():
        scrape = Scrape(b"".join(render_ledger(ledger, "alloc")).decode())
        return [[each.value for each in scrape.select(f"{level}memory_anon_bytes")] for level in ("", "job_")]

    levels.set("running", first, (0,))
    assert served() == [[0], [0]]
    levels.set("orphan", first, (5,))
    levels.set("sibling", second, (2,))
    assert served() == [[5, 2], [7]]
    levels.remove("running")
    levels.set("sibling", second, (None,))
    assert served() == [[5], [5]]
    levels.remove("orphan")
    assert served() == [[], []]
    levels.set("restarted", first, (3,))
    assert served() == [[3], [3]]


class Forks:
    """Processes of 100 MB, each of which has 10 MB to itself. Reading the clock takes `step` seconds."""

    def __init__(self, procfs, step):
        self.procfs, self.step, self.now, self.count = procfs, step, 0.0, 0
        self.pages = SharedPages(self._address_spaces, lambda _: None, self._clock, str(procfs))

    def _clock(self):
        self.now += self.step
        return self.now

    def _address_spaces(self):
        sizes = ((100 * MB, 0, owner, pid) for owner in (1, 2) for pid in range(self.count))
        return b"".join(ADDRESS_SPACE_SIZE.pack(*size) for size in sizes)

    def megabytes(self, count, owners=(1,)):
        self.count = count
        for pid in range(count):
            (self.procfs / str(pid)).mkdir(exist_ok=True)
            text = f"Rss: 1 kB\nPss_Anon: {10240 + 92160 // count} kB\nPss_File: 9 kB\nPss_Shmem: 0 kB\n"
            (self.procfs / f"{pid}/smaps_rollup").write_text(text)
        empty = Headcount(*[0] * len(Headcount._fields))
        headcount = empty._replace(anon=count * 100 * MB, largest_anon=100 * MB, processes=count, forks=count)
        self.pages.begin_reading()
        figures = [self.pages.count_once(owner, headcount)[0] for owner in owners]
        return [anon and round(anon / MB) for anon in figures]


def test_the_overlap_holds_as_workers_come_and_go(tmp_path):
    forks = Forks(tmp_path, step=0)
    assert [forks.megabytes(count) for count in (8, 12, 5, 1)] == [[170], [210], [140], [100]]


def test_slow_page_tables_are_sampled_and_the_next_owner_waits_with_no_figure(tmp_path):
    forks = Forks(tmp_path, step=0.04)
    assert forks.megabytes(30, owners=(1, 2)) == [390, None]
    assert forks.megabytes(30, owners=(1, 2)) == [390, 390]
