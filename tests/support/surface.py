"""What a program may rely on, as data. `python -m support.surface` prints it for a release."""

import inspect
import json
import runpy
from dataclasses import asdict, fields, is_dataclass
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import click

from specc import runtime
from specc.runtime.options import Options

MODULES = ("compare", "gpu.bench", "long_context", "perplexity", "race", "serving.bench")
_PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__next__", "__aiter__", "__anext__")


def surface():
    """A flat mapping. A later release may add to it, and may change nothing in it."""
    facts = {f"option {name}": repr(value) for name, value in asdict(Options()).items()}
    for name in runtime.__all__:
        facts.update(_python_facts(name, getattr(runtime, name)))
    (script,) = entry_points(group="console_scripts", name="specc")
    facts.update(_command_facts("specc", _command_started_by(script.load())))
    for name in (f"specc.tools.{module}" for module in MODULES):
        command = _command_started_by(_run_module, name)
        facts.update(_command_facts(f"python -m {name}", command))
    return facts


def _python_facts(name, value):
    if inspect.isfunction(value):
        yield name, "function"
        yield from _parameter_facts(name, value)
        return
    yield name, "exception" if issubclass(value, Exception) else "class"
    if is_dataclass(value):
        yield from ((f"{name}.{field.name}", "field") for field in fields(value))
        yield from _parameter_facts(name, value)
    for method, function in inspect.getmembers(value, inspect.isfunction):
        if method in _PROTOCOLS or not method.startswith("_"):
            yield f"{name}.{method}", "async" if inspect.iscoroutinefunction(function) else "method"
            yield from _parameter_facts(f"{name}.{method}", function)


def _parameter_facts(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name}(**)", "optional"
            continue
        how = f"at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "keyword"
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        yield f"{name}({parameter.name})", f"{how}, {default}"


def _run_module(name):
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _command_started_by(program, *arguments):
    with (
        mock.patch.object(click.Command, "main", autospec=True) as main,
        mock.patch("signal.signal"),
    ):
        program(*arguments)
    return main.call_args.args[0]


def _command_facts(name, command):
    yield name, "command"
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    for parameter in command.params:
        info = parameter.to_info_dict()
        default = info["default"]
        if isinstance(default, Path):
            default = default.name if default.is_absolute() else str(default)
        traits = ["required" if info["required"] else json.dumps(default)]
        traits += [trait for trait in ("is_flag", "multiple") if info.get(trait)]
        traits += [f"{trait} {info[trait]}" for trait in ("envvar", "nargs") if info[trait]]
        if parameter in arguments:
            yield f"{name} <{arguments.index(parameter)}>", ", ".join(traits)
            continue
        for flag in (*info["opts"], *info["secondary_opts"]):
            yield f"{name} {flag}", ", ".join(traits)
            yield from ((f"{name} {flag}={c}", "choice") for c in info["type"].get("choices", ()))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command_facts(f"{name} {word}", subcommand)


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0, sort_keys=True))
