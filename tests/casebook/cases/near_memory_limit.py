"""Tasks hold 121 of 128 MB, 58 of 64 MB in a tmpfs, and a safe 303 MB under a memory_max of 512."""

from tests.casebook.scenes import python_job

SCENE = "tasks"
HEAP = "kept = b'x' * (115 << 20)"
FILES = "fd = os.memfd_create('files')\nfor _ in range(54): os.write(fd, b'x' * (1 << 20))"


def stage(scene):
    scene.cluster.post("/v1/operator/scheduler/configuration", {"MemoryOversubscriptionEnabled": True})
    roomy = python_job(
        "roomy", "kept = b'x' * (300 << 20)", Resources={"CPU": 10, "MemoryMB": 64, "MemoryMaxMB": 512}
    )
    scene.run(python_job("heap", HEAP, memory=128), python_job("in-tmpfs", FILES, memory=64), roomy)


def expect(answer):
    answer.finds("memory-near-limit", "heap", first=False, remedy="Raise resources.memory,")
    answer.finds("memory-near-limit", "in-tmpfs", first=False, cause="tmpfs")
    assert "roomy" not in answer.named("memory-near-limit")


def mend(scene):
    scene.replace(python_job("heap", HEAP, memory=256))
    scene.replace(python_job("in-tmpfs", FILES, memory=256))
