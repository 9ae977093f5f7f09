"""A child leaves its task's cgroup, and outlives the job."""

from allocscope.model import metrics
from tests.casebook.scenes import jobs_in, python_job
from tests.lab.support import wait_for

SCENE = "tasks"
LEAVES = """
    import glob
    if not os.fork():
        os.setsid()
        if os.fork(): os._exit(0)
        for path in glob.glob('/sys/fs/cgroup/*/cgroup.procs'):
            if 'nomad' not in path:
                with open(path, 'w') as members: members.write('0')
        print('left')
"""


def stage(scene):
    [alloc_id] = scene.run(job := python_job("escapee", LEAVES))
    wait_for(lambda: scene.cluster.output(alloc_id), "the child to leave")
    scene.cluster.stop_job(job)


def awaits(window):
    return "escapee" in jobs_in(window, window.now(metrics.ORPHANS))


def expect(answer):
    finding = answer.finds("orphans", "escapee", cause="left its task's cgroup")
    assert "get cgroups" not in finding["remedy"]


def mend(scene):
    scene.end_orphans("escapee")
