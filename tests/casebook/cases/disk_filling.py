"""A task writes 10 MB a second against an ephemeral_disk of 10 MB."""

from tests.casebook.scenes import python_job

SCENE = "tasks"


def job(most_megabytes):
    source = f"""
        fd = os.open('local/spool', os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        while True:
            os.write(fd, b'x' * (1 << 20))
            if os.fstat(fd).st_size >= {most_megabytes} << 20: os.truncate(fd, 0)
            time.sleep(0.1)
    """
    return python_job("spooler", source, cpu=100, memory=1024)


def stage(scene):
    scene.run(job(2000))


def expect(answer):
    finding = answer.finds("disk-filling", "spooler", cause="ephemeral_disk", remedy="rotate")
    assert finding["seconds_left"] > 0


def mend(scene):
    scene.replace(job(5))
