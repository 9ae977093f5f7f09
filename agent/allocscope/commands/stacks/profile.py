"""What `explain` recorded, and its three forms: call trees, JSON and folded stacks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from allocscope.commands import layout
from allocscope.commands.layout import BOLD, DIM, fit, styled, wrapped
from allocscope.model.owner import Owner
from allocscope.model.text import printable
from allocscope.model.units import count, duration, number

# In the order of `enum event` in explain.bpf.c.
EVENTS = {
    "consul-calls": "Calls to Consul",
    "proc-scans": "/proc scans",
    "statedb-syncs": "Syncs of state.db",
    "syncs": "Syncs",
    "on-cpu": "On CPU",
}
UNKNOWN = "[unknown]"
# The mark by which flame-graph viewers colour a kernel frame.
KERNEL_SUFFIX = "_[k]"
_HOTTEST_FUNCTIONS = 5
# One or two samples are chance, however large their share.
_FEWEST_CPU_SAMPLES = 3
_COMMIT = "bbolt.(*Tx).Commit"
_GO_IMPORT_PATH = re.compile(r"^[\w.~%-]+(?:/[\w.~%-]+)*/")
# Every goroutine, or every system call, starts with one of these.
_BOILERPLATE = re.compile(
    r"runtime\.goexit|.*\.gowrap\d+$|(entry_SYSCALL_64\w*|do_syscall_64|x64_sys_call|el0\w*|do_el0_svc)_\[k\]"
)

Frames = tuple[str, ...]


class Stack(NamedTuple):
    event: str
    owner: Owner
    command: str
    # The outermost first.
    frames: Frames
    # The method and route of a call that Nomad makes to Consul.
    route: str = ""

    @property
    def heading(self) -> Frames:
        """What stands above the frames."""
        return (self.process, self.route) if self.route else (self.process,)

    @property
    def process(self) -> str:
        role, task = self.owner.role, self.owner.task
        link = " " if role == "task" else " of "
        return f"{self.command} ({role}{link * bool(task)}{task})"


class Profile(NamedTuple):
    subject: str
    seconds: float
    cpu_samples_per_second: int
    stacks: Counter[Stack]
    # By event, how many more there were than could be recorded.
    without_stack: Counter[str]
    notes: list[str]
    # Events that could not be watched.
    unwatched: tuple[str, ...] = ()


def as_json(profile: Profile) -> dict[str, object]:
    return {
        **profile._asdict(),
        "seconds": round(profile.seconds, 3),
        "stacks": [
            {
                "event": stack.event,
                "role": stack.owner.role,
                "alloc_id": stack.owner.alloc_id,
                "task": stack.owner.task,
                "command": stack.command,
                "route": stack.route,
                "count": times,
                "frames": stack.frames,
            }
            for stack, times in profile.stacks.most_common()
        ],
    }


def as_folded(profile: Profile) -> str:
    folded: Counter[str] = Counter()
    for stack, times in profile.stacks.items():
        frames = (stack.event, *stack.heading, *stack.frames)
        folded[";".join(printable(frame).replace(";", ":") for frame in frames)] += times
    return "".join(f"{line} {times}\n" for line, times in sorted(folded.items()))


def as_lines(profile: Profile, smallest_share: float) -> Iterator[str]:
    width = layout.terminal_width()
    for line in wrapped(f"{duration(profile.seconds)} of {profile.subject}", width):
        yield styled(line, BOLD)
    absent = []
    for event, title in EVENTS.items():
        stacks: Counter[Frames] = Counter()
        for stack, times in profile.stacks.items():
            if stack.event == event:
                stacks[*stack.heading, *map(_short, _telling(stack))] += times
        if not (total := stacks.total()):
            absent.append(event)
            continue
        smallest = smallest_share * total
        happened = total + profile.without_stack[event]
        yield ""
        if event == "on-cpu":
            smallest = smallest and max(smallest, min(total, _FEWEST_CPU_SAMPLES))
            cores = happened / profile.cpu_samples_per_second / profile.seconds
            yield styled(f"{title}: {cores:.1%} of a core, from {count(total, 'sample')}", BOLD)
        else:
            yield styled(f"{title}: {happened:,}, or {number(happened / profile.seconds)} a second", BOLD)
        if happened > total:
            yield styled(f"That is too many to record: the shares are those of {total:,}.", DIM)
        for times, text in _tree(stacks, smallest):
            yield _line(times / total, text, width)
        if event == "on-cpu" and total >= _HOTTEST_FUNCTIONS * _FEWEST_CPU_SAMPLES:
            yield styled("Innermost functions", BOLD)
            innermost: Counter[str] = Counter()
            for frames, times in stacks.items():
                innermost[frames[-1]] += times
            for function, times in innermost.most_common(_HOTTEST_FUNCTIONS):
                yield _line(times / total, function, width)

    unseen = {
        "consul-calls": "calls to Consul",
        "proc-scans": "/proc scans",
        "syncs": "syncs",
        "on-cpu": "time on a CPU",
    }
    if "statedb-syncs" not in absent:
        del unseen["syncs"]
    nothing = [f"no {text}" for event, text in unseen.items() if event in {*absent} - {*profile.unwatched}]
    notes = [f"Saw {', '.join(nothing)}."] * bool(nothing) + profile.notes
    yield from [""] * bool(notes)
    for note in notes:
        yield from (styled(line, DIM) for line in wrapped(note, width))


def _tree(
    stacks: Mapping[Frames, int], smallest: float, above: int = 0, indent: str = ""
) -> Iterator[tuple[int, str]]:
    """Callers above callees. A count stands only where it changes, and only a fork is indented."""
    branches: defaultdict[str, Counter[Frames]] = defaultdict(Counter)
    for frames, times in stacks.items():
        if frames:
            branches[frames[0]][frames[1:]] += times
    large = sorted((-below.total(), frame) for frame, below in branches.items() if below.total() >= smallest)
    for _, frame in large:
        first, rest = ("", "") if len(large) == 1 else ("+ ", "  " if frame == large[-1][1] else "| ")
        times = branches[frame].total()
        yield (0 if times == above else times), indent + first + frame
        yield from _tree(branches[frame], smallest, times, indent + rest)


def _line(share: float, text: str, width: int) -> str:
    return f"{f'{share:.0%}' if share else '':>6}  {fit(text, max(20, width - 8))}"


def _telling(stack: Stack) -> Iterator[str]:
    previous = ""
    for frame in stack.frames:
        if frame != previous and not _BOILERPLATE.match(frame):
            yield frame
        # Below this, each commit syncs in the same two places.
        if stack.event != "on-cpu" and frame.endswith(_COMMIT):
            return
        previous = frame


def _short(frame: str) -> str:
    if frame.endswith(KERNEL_SUFFIX):
        return f"{frame.removesuffix(KERNEL_SUFFIX)} [kernel]"
    return _GO_IMPORT_PATH.sub("", frame).removesuffix(".abi0")
