"""A sweep's runs as a Slurm job array: the batch script, submitting it, and what became of each run.

Each submission has a numbered folder in OUT/.slurm, which is written before sbatch is called. It holds a job name
that no other submission has, so the queue can be searched for it even if sbatch's answer never arrived.
"""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from onefile_rl.launch.jobs import PACKAGE, Job, UsageError, last_lines, needs_python_path

DEFAULTS = ["--nodes=1", "--ntasks=1", "--signal=B:USR1@60"]
RESERVED = "array job-name output error open-mode requeue no-requeue chdir clusters wrap wait test-only".split()

BATCH = r"""#!/bin/bash
{directives}

case $SLURM_ARRAY_TASK_ID in
{cases}
esac
task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID  # one task's SLURM_JOB_ID would name the whole array
state={folder}/$SLURM_ARRAY_TASK_ID.state
export PYTHONPATH={imports}${{PYTHONPATH:+:$PYTHONPATH}}  # the copy of the script imports what the original would

note() {{ echo "Job $task: $1"; echo "$1" >"$state"; }}
saved_step() {{ sed -nE 's/.*(Saved at step|Trained) ([0-9,]+).*/\2/p' "$log" | tail -n 1 | grep . || echo 0; }}
stop() {{ kill -TERM "$run" 2>/dev/null; }}
requeue() {{
    trap '' TERM  # which the request itself brings
    scontrol requeue "$task" || note "failed: Slurm would not queue it again"
    exit "$status"
}}

run= warned= ended=
trap 'warned=1; stop' USR1  # the time limit is near
trap 'ended=1; stop' TERM   # scancel, pre-emption or a requeue
rm -f "$state"
first_step=$(saved_step)
echo "$ $(printf '%q ' "$@")"
"$@" &
run=$!
[[ $warned$ended ]] && stop
while kill -0 "$run" 2>/dev/null; do wait "$run"; done  # a signal cuts `wait` short
wait "$run"
status=$?

if [[ $status = 0 && -e $folder/summary.json ]]; then
    printf %s "$flags" >"$folder/sweep.json"
    note "finished"
    exit 0
elif [[ $status != 143 && ! $ended ]]; then
    note "failed: it exited with $status"
elif job=$(scontrol show job "$task") && [[ $job != *" Restarts=${{SLURM_RESTART_COUNT:-0}} "* ]]; then
    echo "Job $task: Slurm has queued it again"
elif [[ $job =~ PreemptTime=[0-9] ]]; then  # some clusters cancel what they pre-empt
    echo "Job $task: pre-empted; queuing it again"
    requeue
elif [[ $ended || ! $warned ]]; then
    note "cancelled"
elif [[ $(saved_step) = "$first_step" ]]; then
    note "failed: it made no progress within the time limit; raise --time"
else
    echo "Job $task: the time limit is near; queuing it again"
    requeue
fi
exit $((status ? status : 1))
"""


@dataclass
class Array:
    """One submission."""

    folder: Path
    name: str
    runs: dict[str, str]  # each run's flags by its folder's name, in the order of the tasks
    script: str

    @property
    def copy(self) -> Path:
        """Runs wait for hours, and start again after each time limit, so they must not read a file under edit."""
        return self.folder / "script" / self.script

    def task(self, job: Job) -> int:
        return list(self.runs).index(job.folder.name)


def read_arrays(out: Path) -> list[Array]:
    """Oldest first."""
    arrays = []
    for path in sorted(out.glob(".slurm/*/array.json")):
        try:
            arrays.append(Array(path.parent, **json.loads(path.read_text())))
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"cannot read {path} ({error}): once its jobs have left the queue, remove it") from error
    return arrays


def new_array(out: Path, jobs: list[Job]) -> Array:
    if re.search(r"[\\\n]", str(out.absolute())):
        raise UsageError(f"Slurm cannot log to {out.absolute()}: use an --out without backslashes or line breaks")
    number = 1 + max((int(path.name) for path in out.glob(".slurm/*") if path.name.isdecimal()), default=0)
    name = re.sub(r"[^A-Za-z0-9.-]", "_", out.resolve().name[:40]) + "-" + secrets.token_hex(4)
    runs = {job.folder.name: job.flags() for job in jobs}
    return Array(out / ".slurm" / f"{number:04}", name, runs, Path(jobs[0].command[1]).name)


def sbatch_options(array: Array, options: list[str], at_once: int | None) -> list[str]:
    tasks = f"0-{len(array.runs) - 1}" + (f"%{at_once}" if at_once else "")
    output = str(array.folder.absolute()).replace("%", "%%") + "/%a.log"
    ours = [f"--job-name={array.name}", f"--array={tasks}", f"--output={output}", "--open-mode=append", "--requeue"]
    return [*DEFAULTS, *options, *ours]


def batch_script(array: Array, jobs: list[Job], options: list[str]) -> str:
    cases = []
    for job in jobs:
        values = dict(folder=str(job.folder), log=str(job.log), flags=job.flags())
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in values.items())
        command = shlex.join([job.command[0], str(array.copy.absolute()), *job.command[2:]])
        cases.append(f"{array.task(job)}) {variables}\n   set -- {command} ;;")
    return BATCH.format(
        directives="\n".join(f"#SBATCH {shlex.quote(option)}" for option in options),
        cases="\n".join(cases),
        folder=shlex.quote(str(array.folder)),
        imports=shlex.quote(import_path(jobs[0].command[1])),
    )


def import_path(script: str) -> str:
    """The folders in which the script's copy finds the modules beside the original, and this package."""
    folder = Path(script).resolve().parent
    if needs_python_path(script):
        return f"{folder}:{PACKAGE.parent}"
    return str(folder)


def call(command: list[str], stdin: IO | int = subprocess.DEVNULL) -> str:
    """A Slurm command's output. Raises OSError with its complaint."""
    environment = {name: x for name, x in os.environ.items() if not name.startswith("SQUEUE_")}  # they hide jobs
    result = subprocess.run(command, stdin=stdin, capture_output=True, text=True, errors="replace", env=environment)
    if result.returncode:
        raise OSError("; ".join(result.stderr.strip().splitlines()) or f"{command[0]} exited with {result.returncode}")
    return result.stdout


def open_locked(array: Array) -> IO:
    """The batch script. sbatch reads it from this handle, and so holds the lock for as long as it outlives us."""
    import fcntl  # here, so that local sweeps need none

    file = (array.folder / "batch.sh").open("r+")
    with suppress(OSError):  # a file system without locks
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"an earlier sbatch is still submitting {array.name}: try again in a minute") from None
    return file


def queued(out: Path, jobs: list[Job]) -> dict[Path, str]:
    """The state of each unfinished run that Slurm still holds, by its folder."""
    unfinished = {job.folder.name: job for job in jobs if not job.is_finished()}
    arrays = {array.name: array for array in read_arrays(out) if array.runs.keys() & unfinished.keys()}
    if not arrays:
        return {}
    try:
        for array in arrays.values():
            open_locked(array).close()
        lines = call(["squeue", "--all", "--array", "--noheader", f"--name={','.join(arrays)}", "-o", "%j %K %i %T %R"])
    except OSError as error:
        remedy = f"try again where squeue works, or if none of them is, remove {out / '.slurm'}"
        raise UsageError(f"cannot tell which runs are in Slurm's queue ({error}): {remedy}") from error
    states = {}
    for name, task, job_id, state, where in re.findall(r"^(\S+) (\d+) (\S+) (\S+) ?(.*)", lines, re.MULTILINE):
        array = arrays[name]
        run, flags = list(array.runs.items())[int(task)]
        if job := unfinished.get(run):
            script = Path(job.command[1]).read_bytes()
            is_same = flags == job.flags() and array.copy.exists() and array.copy.read_bytes() == script
            remark = "" if is_same else ", with the script and flags that it was submitted with"
            states[job.folder] = f"{state.lower()} as job {job_id} {where}".strip() + remark
    return states


def past_state(job: Job, arrays: list[Array]) -> str:
    """Of an unfinished run that is not in the queue."""
    for array in reversed(arrays):
        if job.folder.name in array.runs:
            with suppress(FileNotFoundError):
                state = (array.folder / f"{array.task(job)}.state").read_text().strip()
                if not state:
                    return "failed: it could not write its state, as on a full disk"
                return "finished with other flags" if state == "finished" else state
            if (array.folder / "job-id").exists():
                return "cancelled or lost"  # while it waited, or with its node
    return "unfinished" if job.folder.exists() else "new"


def submit(array: Array, jobs: list[Job], options: list[str]) -> str:
    """Returns the array's job id."""
    array.copy.parent.mkdir(parents=True)
    shutil.copyfile(jobs[0].command[1], array.copy)
    (array.folder / "batch.sh").write_text(batch_script(array, jobs, options))
    for job in jobs:  # Slurm names a log by the task's number. Its own messages belong in the run's log too
        (array.folder / f"{array.task(job)}.log").symlink_to(Path("../..", job.log.name))
    (partial := array.folder / "array.partial").write_text(
        json.dumps(dict(name=array.name, runs=array.runs, script=array.script), indent=2)
    )
    partial.replace(array.folder / "array.json")
    with open_locked(array) as file:
        try:  # the options go here too, where they win over SBATCH_* variables
            job_id = call(["sbatch", "--parsable", *options], file).strip().partition(";")[0]
        except OSError as error:
            remedy = "check --partition, --time, --gpus and --sbatch against `sinfo`, and run the command again"
            raise UsageError(f"sbatch did not accept the runs ({error}): {remedy}") from error
    (array.folder / "job-id").write_text(job_id)
    return job_id


def check_installed() -> None:
    for program in "sbatch", "squeue":
        if not shutil.which(program):
            raise UsageError(f"{program} is not on PATH: run this on the cluster's login node, or leave out --slurm")


def run_jobs(out: Path, jobs: list[Job], options: list[str], at_once: int | None, check: Callable[[], None]) -> str:
    """Submit the runs that are neither finished nor in the queue, if `check` passes. Returns each run's state."""
    states, arrays, waiting, lines = queued(out, jobs), read_arrays(out), [], []
    for job in jobs:
        if job.is_finished():  # asked after squeue, as a run may finish and leave the queue meanwhile
            states[job.folder] = "finished"
        elif job.folder not in states:
            waiting.append(job)
            states[job.folder] = past_state(job, arrays)
        lines.append(f"{job.folder}: {states[job.folder]}")
        if states[job.folder].startswith("failed"):
            lines += [f"    {line}" for line in (f"from {job.log}:", *last_lines(job.log))]
    lines.append(f"{list(states.values()).count('finished')} of {len(jobs)} runs are finished.")
    if waiting:
        check()
        array = new_array(out, waiting)
        job_id = submit(array, waiting, sbatch_options(array, options, at_once))
        lines.append(f"Submitted {len(waiting)} as job {job_id}. Run this again for their state, or scancel {job_id}.")
    return "\n".join(lines)


def dry_run(out: Path, jobs: list[Job], options: list[str], at_once: int | None) -> str:
    array = new_array(out, jobs)
    return batch_script(array, jobs, sbatch_options(array, options, at_once))
