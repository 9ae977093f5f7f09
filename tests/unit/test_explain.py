from collections import Counter

import pytest

from allocscope.commands.stacks.profile import Profile, Stack, as_folded, as_lines
from allocscope.commands.stacks.subject import find_named, parse_target
from allocscope.commands.stacks.symbols import Symbols
from allocscope.errors import UserError
from allocscope.model.owner import Owner
from allocscope.model.window import Window
from tests.lab.synthetic import Host


def profile_of(stacks, command="nomad"):
    counts = Counter(
        {Stack(event, Owner("agent"), command, tuple(frames)): n for event, *frames, n in stacks}
    )
    return Profile("PID 1", 10, 100, counts, Counter(), [])


@pytest.mark.parametrize(
    ("text", "target"), [("4194304", 4194304), (" 12\n", 12), ("12345678", "12345678"), (" Web ", "Web")]
)
def test_digits_are_a_pid_unless_they_are_as_long_as_a_short_id(text, target):
    assert parse_target(text) == target


@pytest.mark.parametrize("text", ["", "web", "-1", "\x1b[2J", "٣", "a" * 1000])
def test_what_matches_nothing_is_refused_in_a_short_line(text):
    with pytest.raises(UserError) as caught:
        find_named(parse_target(text), Window(Host().sample()))
    assert str(caught.value).isprintable() and len(str(caught.value)) < 130


def covered(text, names):
    return {alloc_id for alloc_id in names.allocations if find_named(text, names).covers(alloc_id, names)}


def test_a_job_is_named_as_top_shows_it():
    host = Host()
    jobs = [
        ("a", "default"),
        ("a", "default"),
        ("a", "shop"),
        ("Cache", "shop"),
        ("web", "eu"),
        ("web", "us"),
    ]
    ids = [host.allocate(job, namespace=namespace, running=False).id for job, namespace in jobs]
    names = Window(host.sample())
    assert covered("a", names) == covered("a@default", names) == set(ids[:2])
    assert covered("a@shop", names) == {ids[2]}
    assert covered("Cache", names) == {ids[3]}
    with pytest.raises(UserError, match="give one of web@eu, web@us"):
        find_named("web", names)


def test_an_allocation_prefix_must_match_exactly_one():
    host = Host()
    ids = [host.allocate("\x1bweb", running=False).id for _ in range(200)]
    names = Window(host.sample())
    assert covered(ids[0][:8].upper(), names) == {ids[0]}
    sharing = sum(id.startswith("a") for id in ids)
    with pytest.raises(
        UserError, match=rf"^{sharing} allocations start with a, such as a\w{{7}} \(\\x1bweb\)"
    ):
        find_named("a", names)
    with pytest.raises(UserError, match="no job or allocation on this host"):
        find_named("abcdef012", names)


@pytest.mark.parametrize("python", ["/bin/false", "/no/python3"])
def test_without_bcc_the_package_is_named(python):
    with pytest.raises(UserError, match="python3-bpfcc"):
        Symbols(python).wait_until_ready()


def test_the_tree_merges_callers_and_drops_small_branches():
    root = ("statedb-syncs", "runtime.goexit.abi0", "github.com/hashicorp/nomad/client.(*Client).run")
    profile = profile_of(
        [(*root, "a.save", "write", 60), (*root, "a.save", "meta", 2), (*root, "b.put", "write", 38)]
    )
    assert [line.rstrip() for line in as_lines(profile, 0.05)] == [
        "10 s of PID 1",
        "",
        "Syncs of state.db: 100, or 10 a second",
        "  100%  nomad (agent)",
        "        client.(*Client).run",
        "   62%  + a.save",
        "   60%  | write",
        "   38%  + b.put",
        "          write",
        "",
        "Saw no calls to Consul, no /proc scans, no time on a CPU.",
    ]


def test_names_cannot_break_out_of_a_frame():
    profile = profile_of([("on-cpu", "f;g\nh 9", "schedule_[k]", 3)], command="\x1b[2J")
    assert as_folded(profile) == "on-cpu;\\x1b[2J (agent);f:g\\nh 9;schedule_[k] 3\n"
    assert all(line.isprintable() for line in as_lines(profile, 0))
