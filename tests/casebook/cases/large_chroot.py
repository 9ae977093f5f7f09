"""A periodic exec job gets a chroot of 30,000 files each time."""

from tests.lab import jobs

SCENE = "chroots"


def setting(scene):
    return f'"{scene.lab.directory}/library" = "/library"'


def stage(scene):
    for folder in range(100):
        directory = scene.lab.make_directory(f"library/{folder}")
        for number in range(300):
            (directory / str(number)).touch()
    scene.configure_client(f"client {{ chroot_env {{ {setting(scene)} }} }}")
    periodic = {"Enabled": True, "SpecType": "cron", "Spec": "*/5 * * * * * *", "ProhibitOverlap": True}
    scene.cluster.submit(jobs.batch("cleanup", driver="exec") | {"Periodic": periodic})


def expect(answer):
    answer.finds("nomad-overhead", "cleanup", cause="chroot", remedy="chroot_env")


def mend(scene):
    scene.configure_client("", instead_of=setting(scene))
