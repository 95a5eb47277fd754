"""Runs a case's contenders in turn, compares them, and prints each row as it is ready."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from bench.harness import Crashed, cast, is_ours, isolated, measure
from bench.lazy import jax

COLUMNS = ("case", "contender", "first", "warm", "peak", "ratio", "error", "figures")
DEVICE_SECONDS = 60  # For JAX to find its device.


def describe_device():
    device = jax.devices()[0]
    return device.platform, f"JAX {jax.__version__} on {device.device_kind}, {os.cpu_count()} cores"


def print_header(data, wants_gpu):
    """Prints what the run is on, and gives JAX's platform."""
    platform, device = isolated(describe_device, limit=DEVICE_SECONDS)
    if wants_gpu and platform != "gpu":
        print(f"JAX found no GPU: these figures are from the {platform.upper()}.\n")
    source = "real" if data.directory else "generated"
    print(f"{device}; {source} data, scale {data.scale:g}, seed {data.seed}\n")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    return platform


def print_row(*cells):
    cells += ("",) * (len(COLUMNS) - len(cells))
    print("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |", flush=True)


def print_note(case, name, note):
    print_row(case.name, name, *[""] * (len(COLUMNS) - 3), note)


def attempt(case, name, label, inputs, repeat_seconds, limit):
    """What `measure` gives; or None, after a row that says why."""
    if not limit:
        print_note(case, label, "not run: no time left")
        return None
    try:
        return isolated(measure, case, name, inputs, repeat_seconds, limit=limit)
    except Crashed as crash:
        cause, log = crash.args
        if log:
            print(log, file=sys.stderr)
        print_note(case, label, f"failed: {cause[:120]}")
        return None


def oracle(case, exact, schedule):
    if not case.exact_by:
        return case.oracle(exact)
    wide, limit = replace(case, dtype="float64"), schedule.limit(case, essential=True)
    if not (outcome := attempt(wide, case.exact_by, "oracle", vars(exact), 0, limit)):
        return None
    _, result, _ = outcome
    if result.get("converged", True) and np.isfinite(result["answer"]).all():
        return result["answer"]
    print_note(case, "oracle", "failed: did not converge")
    return None


def print_case(case, names, data, schedule, platform):
    """Prints the rows of these contenders, and says whether ours all ran to their end."""
    if not schedule.limit(case, essential=True):
        print_note(case, "", "not run: no time left")
        return False
    try:
        inputs = cast(case.inputs(data), case.dtype)
    except FileNotFoundError as error:
        print_note(case, "", f"no data: {error.filename}")
        return False
    exact = SimpleNamespace(**cast(inputs, "float64"))
    reference, source = oracle(case, exact, schedule), "oracle"
    our_stages, our_result, finished = {}, {}, True
    for name in names:
        if not case.installed(name):
            print_note(case, name, "not installed")
            continue
        limit = schedule.limit(case, essential=is_ours(name))
        if not (outcome := attempt(case, name, name, inputs, schedule.repeat_seconds(case), limit)):
            finished = finished and not is_ours(name)
            continue
        stages, result, ran_on = outcome
        result = cast(result, "float64")
        if name == "ours":
            our_stages, our_result = stages, result
        error = ""
        if "answer" in result and reference is None:
            reference, source = result["answer"], name
        elif "answer" in result:
            error = f"{relative_error(result['answer'], reference):.1e} ({source})"
        figures = case.score(exact, result) | {k: v for k, v in result.items() if v.ndim == 0}
        verdict = (error, ", ".join(f"{key} {show(value)}" for key, value in figures.items()))
        main_stage = max(stages, key=lambda stage: stages[stage].warm)
        for stage, timing in stages.items():
            compared = name != "ours" and stage in our_stages
            cells, key = verdict if stage == main_stage else (), f"answer {stage}"
            if compared and key in result:
                difference = np.abs(result[key] - our_result[key]).max()
                cells = (
                    f"{difference / np.abs(our_result[key]).max():.1e} (ours, of its largest)",
                )
            print_row(
                f"{case.name} {stage}".strip(),
                name if ran_on == platform else f"{name} (on the {ran_on.upper()})",
                duration(timing.first),
                "" if case.once else duration(timing.warm),
                f"{timing.peak / 1e9:.2f} GB",
                f"{timing.warm / our_stages[stage].warm:.2f}" if compared else "",
                *cells,
            )
    return finished


def relative_error(answer, reference):
    return np.max(np.abs(answer.reshape(reference.shape) - reference)) / np.std(reference)


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def show(value):
    value = np.asarray(value).item()
    if not isinstance(value, float):
        return str(value)
    return f"{value:.7g}" if abs(value) >= 100 else f"{value:.4g}"
