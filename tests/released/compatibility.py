"""What a later release may change. Each `*_breaks` function yields the ways in which `new` breaks a user of `old`."""

import inspect
from inspect import Parameter

import torch

_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_NAMED = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
# The keys of these JSON objects are data, such as the names of routes and peers.
_MAPS = "refused", "speedup"
_JSON_TYPES = {dict: "object", list: "list", str: "string", bool: "boolean", int: "number", float: "number"}


def name_breaks(old, new):
    """A constant keeps its value, and a function takes every call that it took, with the same meaning."""
    if new is None:
        yield "it is gone"
    elif old.startswith("(") and new.startswith("("):
        yield from _signature_breaks(_parameters(old), _parameters(new))
    elif new != old:
        yield f"{old} became {new}"


def _parameters(signature):
    return list(inspect.signature(eval(f"lambda {signature[1:-1]}: None", {"torch": torch})).parameters.values())


def _signature_breaks(old, new):
    positional = [each for each in new if each.kind in _POSITIONAL]
    named = {each.name: each for each in new if each.kind in _NAMED}
    kept = set()
    for place, was in enumerate(old):
        if was.kind in _VARIADIC:
            is_shifted = was.kind is Parameter.VAR_POSITIONAL and len(positional) != place
            if is_shifted or was.kind not in {each.kind for each in new}:
                yield f"{was} is gone or has moved"
            continue
        now = dict(enumerate(positional)).get(place) if was.kind in _POSITIONAL else named.get(was.name)
        if now is None or (was.kind in _NAMED and named.get(was.name) is not now):
            yield f"{was.name} is gone, has moved or is of another kind"
            continue
        kept.add(now.name)
        if was.default is not Parameter.empty and repr(now.default) != repr(was.default):
            yield f"{was} became {now}"
        if was.kind is Parameter.POSITIONAL_ONLY and now.kind in _NAMED and old[-1].kind is Parameter.VAR_KEYWORD:
            yield f"{now.name} takes a keyword away from {old[-1]}"
    added = [each for each in new if each.name not in kept and each.kind not in _VARIADIC]
    yield from (f"{each.name} is new and has no default" for each in added if each.default is Parameter.empty)


def schema_breaks(old, new):
    """An operator may gain trailing arguments with defaults, and nothing else."""
    if new is None:
        yield "it is gone"
        return
    old, new = torch._C.parse_schema(old), torch._C.parse_schema(new)
    count = len(old.arguments)
    if list(map(_argument, new.arguments[:count])) != list(map(_argument, old.arguments)):
        yield f"the arguments of {old} became those of {new}"
    if list(map(_argument, new.returns)) != list(map(_argument, old.returns)):
        yield f"the results of {old} became those of {new}"
    yield from (f"{each.name} has no default" for each in new.arguments[count:] if not each.has_default_value())


def _argument(argument):
    alias = argument.alias_info and (argument.alias_info.is_write, argument.alias_info.before_set)
    default = argument.has_default_value(), argument.default_value
    return argument.name, argument.real_type, argument.kwarg_only, alias, default


def commands(command, name="tileway"):
    """For a command and each one below it, how its arguments (by place) and its options (by spelling) are given."""
    arguments = [each for each in command.params if not each.opts[0].startswith("-")]
    options = [each for each in command.params if each.opts[0].startswith("-")]
    spelled = {spelling: each for each in options for spelling in (*each.opts, *each.secondary_opts)}
    parameters = {f"argument {place}": each for place, each in enumerate(arguments, 1)} | spelled
    found = {name: {key: _usage(each) for key, each in parameters.items()}}
    for word, below in getattr(command, "commands", {}).items():
        found |= commands(below, f"{name} {word}")
    return found


def _usage(parameter):
    is_repeated = parameter.multiple or parameter.nargs == -1
    takes = "nothing" if getattr(parameter, "is_flag", False) else "values" if is_repeated else "a value"
    default = getattr(parameter.default, "value", parameter.default)
    return {"takes": takes, "default": "required" if parameter.required else default}


def command_breaks(old, new):
    """A command takes every command line that it took, with the same defaults."""
    if new is None:
        yield "it is gone"
        return
    for key, was in old.items():
        now = new.get(key)
        if now is None:
            yield f"{key} is gone"
        elif now["takes"] != was["takes"] and (was["takes"], now["takes"]) != ("a value", "values"):
            yield f"{key} took {was['takes']} and takes {now['takes']}"
        elif was["default"] not in ("required", now["default"]):
            yield f"the default of {key} was {was['default']} and is {now['default']}"
    yield from (f"{key} is new and required" for key in new.keys() - old if new[key]["default"] == "required")


def json_keys(value, path=""):
    """The path of each value in a JSON document, with its type. A null has none, so it never hides another row's."""
    found = {path or ".": _JSON_TYPES.get(type(value))}
    if isinstance(value, dict):
        children = [(f"{path}.{'*' if path.endswith(_MAPS) else key}", each) for key, each in value.items()]
    else:
        children = [(f"{path}[]", each) for each in value] if isinstance(value, list) else []
    for place, child in children:
        for key, kind in json_keys(child, place).items():
            found[key] = kind or found.get(key)
    return found


def json_breaks(old, new):
    """Every key stays, with its type."""
    for key, kind in old.items():
        if key not in new:
            yield f"{key} is gone"
        elif kind and new[key] != kind:
            yield f"{key} was of type {kind} and is of type {new[key]}"
