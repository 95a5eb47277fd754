"""Runs a case's contenders in turn, compares them, and prints each row as it is ready."""

import os
import sys
from types import SimpleNamespace

import numpy as np

from bench.harness import Crashed, cast, isolated, measure
from bench.lazy import jax

COLUMNS = ("case", "contender", "first", "warm", "peak", "ratio", "error", "figures")


def describe_device():
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores"


def print_header(data):
    source = "real" if data.directory else "generated"
    print(f"{isolated(describe_device)}; {source} data, scale {data.scale:g}, seed {data.seed}\n")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))


def print_row(*cells):
    cells += ("",) * (len(COLUMNS) - len(cells))
    print("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |", flush=True)


def print_note(case, name, note):
    print_row(case.name, name, *[""] * (len(COLUMNS) - 3), note)


def print_case(case, names, data):
    """Prints the rows of these contenders, and says whether ours all ran to their end."""
    try:
        inputs = cast(case.inputs(data), case.dtype)
    except FileNotFoundError as error:
        print_note(case, "", f"no data: {error.filename}")
        return False
    exact = SimpleNamespace(**cast(inputs, "float64"))
    reference, source = case.oracle(exact), "oracle"
    our_stages, finished = {}, True
    for name in names:
        if not case.installed(name):
            print_note(case, name, "not installed")
            continue
        try:
            stages, result = isolated(measure, case, name, inputs)
        except Crashed as crash:
            cause, log = crash.args
            print(log, file=sys.stderr)
            print_note(case, name, f"failed: {cause[:120]}")
            finished = finished and not name.startswith("ours")
            continue
        result = cast(result, "float64")
        if name == "ours":
            our_stages = stages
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
            print_row(
                f"{case.name} {stage}".strip(),
                name,
                duration(timing.first),
                duration(timing.warm),
                f"{timing.peak / 1e9:.2f} GB",
                f"{timing.warm / our_stages[stage].warm:.2f}" if compared else "",
                *(verdict if stage == main_stage else ()),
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
