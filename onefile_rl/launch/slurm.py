"""A sweep's runs as a Slurm job array: the batch script, submitting it, and the state of each run.

Each submission has a numbered folder in OUT/.slurm, which is written before sbatch is called. It holds a job name
that no other submission has, so the queue can be searched for it even if sbatch's answer never arrived.
"""

import argparse
import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from onefile_rl.errors import UsageError
from onefile_rl.launch.command import MANY, check_flags
from onefile_rl.launch.jobs import PACKAGE, Job, import_variables
from onefile_rl.launch.pool import Pool
from onefile_rl.system import count_cores, write_atomically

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
progress() {{ cat "$folder/progress.json" || wc -l "$folder/episodes.csv"; }} 2>/dev/null
stop() {{ kill -TERM "$run" 2>/dev/null; }}
requeue() {{
    echo "Job $task: $1; queuing it again"
    trap '' TERM  # which the request itself brings
    scontrol requeue "$task" || note "failed: Slurm would not queue it again"
}}

run= warned= ended=
trap 'warned=1; stop' USR1  # the time limit is near
trap 'ended=1; stop' TERM   # scancel, pre-emption or a requeue
rm -f "$state"
progress_before=$(progress)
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
    requeue "pre-empted"
elif [[ $ended || ! $warned ]]; then
    note "cancelled"
elif [[ $(progress) = "$progress_before" ]]; then
    note "failed: it made no progress within the time limit; raise --time"
else
    requeue "the time limit is near"
fi
exit $((status ? status : 1))
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    differences = "--gpus is how many a run gets, as 1 or a100:1. Without --jobs, all may run at once."
    add = parser.add_argument_group("on a cluster", differences).add_argument
    add("--slurm", action="store_true", help="submit what is neither finished nor queued, and return")
    add("--partition", help="default: the cluster's")
    add("--time", help="such as 4:00:00; a run that needs longer saves, and is queued again")
    add("--sbatch", type=sbatch_option, **MANY, metavar="OPTION=X", help="other options, without dashes: mem=8G")


def sbatch_option(text: str) -> str:
    """`mem=8G` as `--mem=8G`."""
    option = text.removeprefix("--")
    if not re.fullmatch(r"[a-z][a-z-]+(=.+)?", option):
        raise argparse.ArgumentTypeError(f"{text} should be a long option of sbatch, like mem=8G or exclusive")
    if option.partition("=")[0] in RESERVED:
        raise argparse.ArgumentTypeError(f"a sweep could not follow its runs with {text}: leave it out")
    return f"--{option}"


def check_options(args: argparse.Namespace) -> None:
    if not args.slurm:
        if args.partition or args.time or args.sbatch:
            raise UsageError("--partition, --time and --sbatch are for a cluster: add --slurm, or leave them out")
    elif args.gpus and not re.fullmatch(r"(\S+:)?[1-9]\d*", " ".join(args.gpus)):
        raise UsageError("with --slurm, --gpus is how many a run gets, as Slurm chooses which: use --gpus 1")
    elif re.search(r"[\\\n]", str(args.out.absolute())):
        raise UsageError(f"Slurm cannot log to {args.out.absolute()}: use an --out without backslashes or line breaks")
    elif not args.dry_run and not shutil.which("sbatch"):
        raise UsageError("sbatch is not on PATH: run this on the cluster's login node, or leave out --slurm")


@dataclass
class JobArray:
    """One submission. Its array.json holds all but the folder."""

    folder: Path
    name: str
    runs: dict[str, str]  # each run's flags as JSON, by its folder's name, in the order of the tasks
    script: str

    @property
    def script_copy(self) -> Path:
        """Runs wait for hours, and start again after each time limit, so they must not read a file under edit."""
        return self.folder / "script" / self.script


def read_arrays(out: Path) -> list[JobArray]:
    """Newest first."""
    arrays = []
    for path in sorted(out.glob(".slurm/*/array.json"), reverse=True):
        try:
            arrays.append(JobArray(path.parent, **json.loads(path.read_text())))
        except (ValueError, TypeError) as error:
            raise UsageError(f"cannot read {path} ({error}): once its jobs have left the queue, remove it") from error
    return arrays


def new_array(args: argparse.Namespace, jobs: list[Job]) -> JobArray:
    number = 1 + max((int(path.name) for path in args.out.glob(".slurm/*") if path.name.isdecimal()), default=0)
    name = re.sub(r"[^A-Za-z0-9.-]", "_", args.out.resolve().name[:40]) + "-" + secrets.token_hex(4)
    runs = {job.folder.name: json.dumps(job.flags) for job in jobs}
    return JobArray(args.out / ".slurm" / f"{number:04}", name, runs, args.script.name)


def sbatch_options(array: JobArray, args: argparse.Namespace) -> list[str]:
    named = {"partition": args.partition, "time": args.time, "gpus": "".join(args.gpus)}
    given = [f"--{name}={value}" for name, value in named.items() if value]
    tasks = f"0-{len(array.runs) - 1}" + (f"%{args.jobs}" if args.jobs else "")
    output = str(array.folder.absolute()).replace("%", "%%") + "/%a.log"
    fixed = [f"--job-name={array.name}", f"--array={tasks}", f"--output={output}", "--open-mode=append", "--requeue"]
    return DEFAULTS + given + args.sbatch + fixed


def batch_script(array: JobArray, args: argparse.Namespace, jobs: list[Job]) -> str:
    cases = []
    for task, job in enumerate(jobs):
        variables = f"folder={shlex.quote(str(job.folder))} flags={shlex.quote(json.dumps(job.flags))}"
        command = shlex.join([sys.executable, str(array.script_copy.absolute()), *job.command[2:]])
        cases.append(f"{task}) {variables}\n   set -- {command} ;;")
    imports = str(args.script.resolve().parent)
    if import_variables(args.script):
        imports += f":{PACKAGE.parent}"
    return BATCH.format(
        directives="\n".join(f"#SBATCH {shlex.quote(option)}" for option in sbatch_options(array, args)),
        cases="\n".join(cases),
        folder=shlex.quote(str(array.folder)),
        imports=shlex.quote(imports),
    )


def call_slurm(command: list[str], stdin: IO | int = subprocess.DEVNULL) -> str:
    """The command's output. Raises OSError with its complaint."""
    variables = {name: x for name, x in os.environ.items() if not name.startswith("SQUEUE_")}  # those would hide jobs
    result = subprocess.run(command, stdin=stdin, capture_output=True, text=True, errors="replace", env=variables)
    if result.returncode:
        raise OSError("; ".join(result.stderr.splitlines()) or f"{command[0]} exited with {result.returncode}")
    return result.stdout


def lock_batch_script(array: JobArray) -> IO:
    """sbatch reads from this handle, and so holds the lock. If it outlives us, the next sweep waits for it."""
    import fcntl  # Windows has none, and runs local sweeps

    file = (array.folder / "batch.sh").open("r+")
    with suppress(OSError):  # a file system without locks
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def submit(args: argparse.Namespace, jobs: list[Job]) -> str:
    """Returns the array's job id."""
    array = new_array(args, jobs)
    array.script_copy.parent.mkdir(parents=True)
    shutil.copyfile(args.script, array.script_copy)
    (array.folder / "batch.sh").write_text(batch_script(array, args, jobs))
    for task, job in enumerate(jobs):  # Slurm names a log by the task's number
        (array.folder / f"{task}.log").symlink_to(Path("../..", job.log.name))
    record = dict(name=array.name, runs=array.runs, script=array.script)
    write_atomically(array.folder / "array.json", json.dumps(record, indent=2).encode())
    with lock_batch_script(array) as file:
        try:  # the options go here too, where they win over SBATCH_* variables
            answer = call_slurm(["sbatch", "--parsable", *sbatch_options(array, args)], file)
        except OSError as error:
            remedy = "check --partition, --time, --gpus and --sbatch against `sinfo`, and run the command again"
            raise UsageError(f"sbatch did not accept the runs ({error}): {remedy}") from error
    job_id = answer.strip().partition(";")[0]
    (array.folder / "job-id").write_text(job_id)
    return job_id


def queue_states(out: Path, jobs: list[Job]) -> dict[Job, str]:
    """The state of each unfinished job that is in Slurm's queue."""
    unfinished = {job.folder.name: job for job in jobs if not job.is_finished()}
    arrays = {array.name: array for array in read_arrays(out) if array.runs.keys() & unfinished.keys()}
    if not arrays:
        return {}
    for array in arrays.values():
        lock_batch_script(array).close()
    try:
        queue = call_slurm(["squeue", "--all", "--array", f"--name={','.join(arrays)}", "-o", "%j %K %i %T %R"])
    except OSError as error:
        remedy = f"try again where squeue works, or if none of them is, remove {out / '.slurm'}"
        raise UsageError(f"cannot tell which runs are in Slurm's queue ({error}): {remedy}") from error
    states = {}
    for name, task, job_id, state, place in re.findall(r"^(\S+) (\d+) (\S+) (\S+) ?(.*)", queue, re.MULTILINE):
        array = arrays[name]
        run, flags = list(array.runs.items())[int(task)]
        if job := unfinished.get(run):
            states[job] = f"{state.lower()} as job {job_id} {place}".strip()
            if flags != json.dumps(job.flags) or array.script_copy.read_bytes() != job.script.read_bytes():
                states[job] += ", with the script and flags that it was submitted with"
    return states


def last_state(job: Job, arrays: list[JobArray]) -> str:
    """How an unfinished job left the queue, if it has been there."""
    for array in arrays:
        if job.folder.name not in array.runs:
            continue
        path = array.folder / f"{list(array.runs).index(job.folder.name)}.state"
        if path.exists():
            state = path.read_text().strip() or "failed: it could not write its state, as on a full disk"
            return "finished with other flags" if state == "finished" else state
        if (array.folder / "job-id").exists():
            return "cancelled or lost"  # while it waited, or with its node
    return "unfinished" if job.folder.exists() else "new"


def run_on_cluster(args: argparse.Namespace, jobs: list[Job]) -> int:
    """Shows each job's state, and submits those that are neither finished nor in the queue."""
    queued = queue_states(args.out, jobs)
    arrays = read_arrays(args.out)
    missing = []
    for job in jobs:
        if job.is_finished():  # asked after squeue, as a job may finish and leave the queue meanwhile
            state = "finished"
        elif job in queued:
            state = queued[job]
        else:
            state = last_state(job, arrays)
            missing.append(job)
        print(f"{job.folder}: {state}")
        if state.startswith("failed"):
            print(f"    from {job.log}:\n{job.last_lines()}")
    print(f"{sum(job.is_finished() for job in jobs)} of {len(jobs)} runs are finished.", flush=True)
    if missing:
        with Pool(min(4, count_cores()), gpus=[]) as pool:  # a login node is shared
            check_flags(args, args.grid, pool)
        job_id = submit(args, missing)
        print(f"Submitted {len(missing)} as job {job_id}. Run this again for their state, or scancel {job_id}.")
    return 0
