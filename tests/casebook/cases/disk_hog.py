"""A task writes and syncs as fast as the disk allows."""

from tests.casebook.scenes import python_job

SCENE = "disk-and-api"


def job(pause):
    source = f"""
        fd, block = os.open('local/journal', os.O_WRONLY | os.O_CREAT), b'x' * (256 << 10)
        while True:
            os.pwrite(fd, block, random.randrange(64) * len(block))
            os.fsync(fd)
            time.sleep({pause})
    """
    return python_job("journal", source, cpu=1000)


def stage(scene):
    scene.run(job(0))


def expect(answer):
    answer.finds("disk-io", "journal", remedy="a disk of its own", severity="warning")
    assert "journal" not in answer.named("disk-filling")


def mend(scene):
    scene.replace(job(1))
