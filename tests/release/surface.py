"""Prints, as JSON, what the Graphmill on the path offers to programs and operators.

Its argument is a release's manual, which says which names are public. `offers` is a list of plain
facts. `needs` has what each function, command and request cannot do without.
"""

import importlib
import importlib.util
import inspect
import json
import re
import sys
from pathlib import Path

import msgspec
import typer

import graphmill
from graphmill.cli import app
from graphmill_models.settings import SchedulerSettings, WorkerSettings
from graphmill_scheduler.http.endpoints import ENDPOINTS
from graphmill_scheduler.http.openapi import document

MANUAL = "".join(page.read_text() for page in Path(sys.argv[1]).glob("*.md"))
WORDS = set(re.findall(r"\w+", MANUAL))
CONTEXTS = {"__enter__", "__exit__", "__aenter__", "__aexit__"}

offers, needs = set(), {}


def describe_value(name, value):
    offers.add(name)
    if inspect.isfunction(value):
        describe_signature(name, value)
    elif inspect.isclass(value):
        describe_class(name, value)


def describe_class(name, kind):
    if issubclass(kind, Exception):
        offers.update(f"{name} derives from {base.__name__}" for base in kind.__mro__)
    elif re.search(rf"\b{kind.__name__}\(", MANUAL):
        describe_signature(name, kind)
    offers.update(f"{name}.{member}" for member in CONTEXTS.intersection(dir(kind)))
    for member in WORDS.intersection(dir(kind)):
        if not member.startswith("_"):
            describe_value(f"{name}.{member}", inspect.getattr_static(kind, member))


def describe_signature(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needs[name] = []
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            offers.add(f"{name} takes {parameter.kind.description} arguments")
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            offers.add(f"{name} takes {parameter.name} at {position}")
        if parameter.kind != parameter.POSITIONAL_ONLY:
            offers.add(f"{name} takes {parameter.name}=")
        if parameter.default is parameter.empty:
            needs[name].append(parameter.name)
        else:
            offers.add(f"{name} has the default {parameter.name}={parameter.default!r}")


def describe_command(name, command):
    offers.add(name)
    options = [p for p in command.params if p.param_type_name == "option"]
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for option in options:
        value = "" if option.is_flag else " VALUE"
        offers.update(f"{name} {flag}{value}" for flag in option.opts + option.secondary_opts)
    offers.update(f"{name} takes argument {position}" for position in range(len(arguments)))
    needs[name] = [option.opts[0] for option in options if option.required]
    needs[name] += [f"argument {position}" for position, a in enumerate(arguments) if a.required]
    for word, subcommand in getattr(command, "commands", {}).items():
        describe_command(f"{name} {word}", subcommand)


def describe_routes():
    for endpoint in ENDPOINTS:
        route = f"{endpoint.method} {endpoint.path}"
        roles = ["anybody"] if endpoint.roles is None else ["operator", *endpoint.roles]
        offers.update(f"{route} is open to {role}" for role in roles)
    api = document(ENDPOINTS)
    schemas = api["components"]["schemas"]
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            route, given = f"{method.upper()} {path}", operation.get("parameters", [])
            offers.update(f"{route} takes {parameter['name']}" for parameter in given)
            needs[route] = [parameter["name"] for parameter in given if parameter.get("required")]
            request, reply = operation.get("requestBody"), operation["responses"].get("200")
            describe_fields(f"{route} takes body", request, schemas, is_request=True)
            describe_fields(f"{route} gives body", reply, schemas, is_request=False)


def describe_fields(name, schema, schemas, is_request, within=()):
    """By their paths in the body, since the names of schemas never reach the wire."""
    if isinstance(schema, list):
        for item in schema:
            describe_fields(name, item, schemas, is_request, within)
    elif isinstance(schema, dict):
        if (target := schema.get("$ref")) and target not in within:
            inner = schemas[target.rpartition("/")[2]]
            describe_fields(name, inner, schemas, is_request, (*within, target))
        offers.update(f"{name} may be {choice!r}" for choice in schema.get("enum", ()))
        for field, inner in schema.get("properties", {}).items():
            offers.add(f"{name}.{field}")
            describe_fields(f"{name}.{field}", inner, schemas, is_request, within)
        if is_request and "properties" in schema:
            # Each member of a tagged union has needs of its own.
            tags = [p["enum"] for p in schema["properties"].values() if len(p.get("enum", ())) == 1]
            needs.setdefault(f"{name} as {tags}" if tags else name, []).extend(
                schema.get("required", ())
            )
        others = [inner for key, inner in schema.items() if key not in ("properties", "default")]
        describe_fields(name, others, schemas, is_request, within)


for public in graphmill.__all__:
    describe_value(f"graphmill.{public}", getattr(graphmill, public))
for module, imported in re.findall(r"^from (graphmill\S*) import (\w+)$", MANUAL, re.MULTILINE):
    describe_value(f"{module}.{imported}", getattr(importlib.import_module(module), imported))
for module in re.findall(r"celery -A (\S+)", MANUAL):
    offers.add(f"celery -A {module} is a {type(importlib.import_module(module).app).__name__}")
for package in {"graphmill", *re.findall(r"python -m (graphmill\w*)", MANUAL)}:
    if importlib.util.find_spec(f"{package}.__main__"):
        offers.add(f"python -m {package}")
for settings in (SchedulerSettings, WorkerSettings):
    fields = msgspec.structs.fields(settings)
    offers.update(f"{settings.__name__} reads GRAPHMILL_{field.name.upper()}" for field in fields)
describe_command("graphmill", typer.main.get_command(app))
describe_routes()
print(json.dumps({"offers": sorted(offers), "needs": needs}))
