"""A task reads a 100 MB file at random within a limit of 32 MB."""

import os

from tests.casebook.scenes import python_job

SCENE = "tasks"


def job(scene, memory):
    source = f"""
        index = mmap.mmap(os.open('{scene.lab.directory}/index', os.O_RDONLY), 0, prot=mmap.PROT_READ)
        index.madvise(mmap.MADV_RANDOM)
        while True:
            for _ in range(100): index[random.randrange(len(index))]
            time.sleep(0.01)
    """
    return python_job("search", source, cpu=100, memory=memory)


def stage(scene):
    with open(scene.lab.directory / "index", "wb", buffering=0) as file:
        file.write(b"x" * (100 << 20))
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    scene.run(job(scene, 32))


def expect(answer):
    answer.finds("memory-thrashing", "search", cause="memory limit", remedy="Raise resources.memory")
    assert "search" not in answer.named("cpu-over-reservation") + answer.named("cpu-starved", "victims")


def mend(scene):
    scene.replace(job(scene, 256))
