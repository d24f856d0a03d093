"""Lists what an install offers to users' programs, one fact a line.

`python -m tests.support.interface` prints the list. tests/stored has that of each release.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

import shardwright as sw
from shardwright.conf.schema import Config
from shardwright.launch import cli
from tests.support.commands import BIN, shardwright

REQUIRED = "requires"  # a new fact with this word breaks old callers, so it is no mere addition


def library():
    for name in sw.__all__:
        value = getattr(sw, name)
        yield f"sw.{name}"
        if not inspect.isclass(value):
            yield from _signature(f"sw.{name}", value)
            continue
        for base in value.__mro__[1:]:
            if not base.__module__.startswith("shardwright") or base.__name__ in sw.__all__:
                yield f"sw.{name} is a {base.__name__}"
        if not issubclass(value, Exception):
            yield from _signature(f"sw.{name}", value)
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            yield f"sw.{name}.{field.name}"
        for member in dir(value):
            own = inspect.getattr_static(value, member)
            function = own.fget if isinstance(own, property) else getattr(value, member)
            ours = (getattr(function, "__module__", None) or "").startswith("shardwright")
            if ours and not member.startswith("_"):
                yield f"sw.{name}.{member}"
                yield from _signature(f"sw.{name}.{member}", function)


def _signature(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        subject = f"{name}({parameter.name})"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}(...) takes {parameter.kind.description} arguments"
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{subject} is argument {position}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"{subject} is a keyword"
        if parameter.default is parameter.empty:
            yield f"{name} {REQUIRED} {parameter.name}"
        else:
            yield f"{subject} defaults to {parameter.default!r}"


def _printed(command, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        importlib.import_module(f"shardwright.launch.{command}").main(list(arguments))
    return printed.getvalue()


def commands():
    for command in cli.COMMANDS:
        yield f"shardwright {command}"
        usage = _printed(command, "--help").partition("\ngroups:")[0]
        for flag in re.findall(r"(?<![\w-])--?[a-z]+", usage):
            yield f"shardwright {command} {flag}"
        module = importlib.import_module(f"shardwright.launch.{command}")
        if '__name__ == "__main__"' in inspect.getsource(module):
            yield f"python -m {module.__name__}"


def config():
    """Every key with its default, what each option of a group changes, and the values allowed."""

    def settings(*overrides):
        return set(_leaves(yaml.safe_load(_printed("plan", "--cfg", "job", *overrides))))

    defaults = settings()
    yield from defaults
    groups = _printed("plan", "--help").partition("\ngroups:\n")[2].partition("\n\n")[0]
    for line in groups.splitlines():
        group, _, options = line.strip().partition("=")
        for option in options.split(" | "):
            yield f"{group}={option}"
            own = settings(f"{group}={option}")
            if not group.startswith("+"):
                yield from (f"{group}={option}: {s}" for s in own if s.startswith(f"{group}."))
            yield from (f"{group}={option}: {setting}" for setting in own - defaults)
    schema = TypeAdapter(Config).json_schema()
    yield from _allowed(schema, schema["$defs"], "")


def _leaves(fields, prefix=""):
    for name, value in fields.items():
        if value and isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name} = {json.dumps(value)}"


def _allowed(schema, definitions, key):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _allowed(choice, definitions, key)
    for name, part in schema.get("properties", {}).items():
        yield from _allowed(part, definitions, f"{key}.{name}".lstrip("."))
    if isinstance(schema.get("additionalProperties"), dict):
        yield from _allowed(schema["additionalProperties"], definitions, f"{key}.NAME")
    if "const" in schema or "enum" in schema:
        yield from (f"{key} may be {value}" for value in schema.get("enum") or [schema["const"]])
    elif key and "type" in schema:
        yield f"{key} may be of type {schema['type']}"


def _fields(value, path):
    if isinstance(value, dict):
        for name, part in value.items():
            yield f"{path}.{name}"
            yield from _fields(part, f"{path}.{name}")
    elif isinstance(value, list):
        for part in value:
            yield from _fields(part, f"{path}[]")


def _job(folder):
    """A run that fills every optional field: dynamic and disk tables, buckets, and a target."""
    rows = (f"{n % 2},u{n % 50},i{n % 31},c{n % 3},a|t{n % 4},{n % 7},{n}\n" for n in range(200))
    (folder / "rows.csv").write_text("y,user,item,city,tags,age,price\n" + "".join(rows))
    return [
        *["data=table", "data.path=rows.csv", "data.label=y", "data.cache_dir=cache"],
        *["data.categorical=[user,item,city]", "data.multi_valued=tags"],
        *["data.numeric=[age,price]", "+data.per_column={user:{ids:dynamic},age:{buckets:3}}"],
        *["+planner.constraints.item={cache_rows:30}", "cluster.disk_per_rank=1GiB"],
        *["cluster.disk_dir=disk", "train.batch_size=20", "train.log_every=1"],
    ]


def files(folder):
    job = [*_job(folder), "train.max_steps=2", "train.target=0.999"]
    shardwright("train", *job, "run_dir=run", cwd=folder)
    shardwright("export", "run_dir=run", cwd=folder)
    shardwright("predict", "run_dir=run", cwd=folder)
    shardwright("report", "run_dir=run", cwd=folder)
    shardwright("calibrate", "cluster.hardware=run/hardware.json", cwd=folder)
    scores = shardwright("evaluate", "run_dir=run", "output=json", cwd=folder).stdout
    yield from _fields(json.loads(scores), "evaluate output=json: ")
    for path in (folder / "run").rglob("[!.]*"):
        name = re.sub(r"(?<=step_)\d+|(?<=tfevents\.)\d+", "N", str(path.relative_to(folder)))
        yield name
        if path.suffix == ".json":
            yield from _fields(json.loads(path.read_text()), f"{name}: ")
        if path.name == "checkpoint.json":
            run = json.loads(json.loads(path.read_text())["state"]["run"])
            yield from _fields(run, f"{name}: .state.run")
        if path.suffix == ".jsonl":
            for line in path.read_text().splitlines():
                yield from _fields(json.loads(line), f"{name}: ")
        if path.suffix == ".csv":
            yield f"{name}: {path.read_text().splitlines()[0]}"


def endpoint(folder):
    settings = ["watch.port=0", "train.max_steps=100000", "checkpoint.keep=0", "run_dir=watched"]
    with subprocess.Popen(
        [BIN / "shardwright", "train", *_job(folder), *settings],
        cwd=folder,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as trainer:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", trainer.stdout.readline())[0]

            def get(route):
                with urllib.request.urlopen(address + route, timeout=30) as reply:
                    return reply.read().decode()

            for _ in range(600):
                if json.loads(get("/status"))["ranks"]:
                    break
                time.sleep(0.05)
            yield f"GET /health: {get('/health').strip()}"
            yield from _fields(json.loads(get("/status")), "GET /status: ")
            for family in text_string_to_metric_families(get("/metrics")):
                for sample in family.samples:
                    yield f"GET /metrics: {family.type} {sample.name} {sample.labels}"
        finally:
            trainer.kill()


def offered(folder):
    return {*library(), *commands(), *config(), *files(folder), *endpoint(folder)}


# Files of a format that is still read but no longer written, and those that are written instead.
REPLACED = {"run/checkpoints/step_N/rank_0.bin": "run/checkpoints/step_N/rank_0.safetensors"}


def broken(released, now):
    """The released facts that no longer hold, and new demands on callers of released functions."""
    released = {REPLACED.get(fact, fact) for fact in released}
    withdrawn = {fact for fact in released - now if f" {REQUIRED} " not in fact}
    demands = {
        fact
        for fact in now - released
        if f" {REQUIRED} " in fact and fact.partition(" ")[0] in released
    }
    return sorted(withdrawn | demands)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("\n".join(sorted(offered(Path(scratch)))))
