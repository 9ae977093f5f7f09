"""Builders of Nomad jobs, in the API's JSON form. Capitalised keywords become fields as they are."""

from pathlib import Path

from tests.lab import programs

NO_RESTART = {"Attempts": 0, "Mode": "fail"}
# The host's programs, read-only, for an exec task that needs more than busybox: volume name -> path.
HOST_VOLUMES = {name: f"/{name}" for name in ("usr", "lib", "lib64") if Path("/", name).exists()}


def task(name, argv, driver="raw_exec", *, cpu=10, memory=128, config=None, **fields):
    """`argv` is a list, or a script for busybox's shell. A docker task takes `config={"image": ...}`."""
    if isinstance(argv, str):
        busybox = programs.system("busybox") if driver == "raw_exec" else "/bin/busybox"
        argv = [busybox, "sh", "-c", argv]
    command, *arguments = map(str, argv)
    return {
        "Name": name,
        "Driver": driver,
        "Config": {"command": command, "args": arguments, **(config or {})},
        "Resources": {"CPU": cpu, "MemoryMB": memory},
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
        "KillTimeout": 10**9,
        **fields,
    }


def with_host_programs(exec_task):
    """Mount the host's /usr into an exec task, which is far quicker than copying it into the chroot."""
    mounts = [{"Volume": name, "Destination": f"/{name}", "ReadOnly": True} for name in HOST_VOLUMES]
    # Old Nomads look for the command before they mount anything.
    argv = [exec_task["Config"]["command"], *exec_task["Config"]["args"]]
    config = {**exec_task["Config"], "command": "/bin/busybox", "args": ["env", *argv]}
    return {**exec_task, "Config": config, "VolumeMounts": mounts}


def job(job_id, *tasks, type="service", count=1, group=None, **fields):
    """One task group, called "group", that neither restarts nor reschedules; `group` overrides its fields."""
    task_group = {
        "Name": "group",
        "Count": count,
        "Tasks": list(tasks),
        "RestartPolicy": NO_RESTART,
        "EphemeralDisk": {"SizeMB": 10},
    }
    if type in ("service", "batch"):
        task_group["ReschedulePolicy"] = {"Attempts": 0, "Unlimited": False}
    if type == "service":
        task_group["Update"] = {"MaxParallel": 0}
    if any("VolumeMounts" in each for each in tasks):
        task_group["Volumes"] = {
            name: {"Name": name, "Type": "host", "Source": name, "ReadOnly": True} for name in HOST_VOLUMES
        }
    return {
        "ID": job_id,
        "Name": job_id,
        "Type": type,
        "Datacenters": ["dc1"],
        "TaskGroups": [{**task_group, **(group or {})}],
        **fields,
    }


def service(job_id, argv="sleep 86400", driver="raw_exec", count=1, **task_options):
    """A service job with one task, called "main"."""
    return job(job_id, task("main", argv, driver, **task_options), count=count)


def batch(job_id, argv="true", driver="raw_exec", count=1, **task_options):
    """A batch job with one task, called "main"."""
    return job(job_id, task("main", argv, driver, **task_options), type="batch", count=count)


def crash_loop(job_id, delay=1.0, driver="raw_exec"):
    """A service whose task fails at once, and is restarted after `delay` seconds for ever."""
    policy = {"Attempts": 10**5, "Delay": int(delay * 10**9), "Interval": 10**15, "Mode": "delay"}
    return job(job_id, task("main", "exit 1", driver, cpu=100), group={"RestartPolicy": policy})
