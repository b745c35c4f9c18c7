"""`--define`: custom operators, given as ONNX functions."""

import operator
from collections.abc import Iterable, Sequence

import onnx
from google.protobuf.message import DecodeError

from harness.errors import InputError
from harness.support.options import Definition

# The parser reads several functions only within a model. This adds no line to its messages.
_EMPTY_MODEL = "<ir_version: 10> empty () => () {} "
# The opsets in which operators changed their meaning, but neither their inputs nor their defaults.
_REDEFINED = {"GroupNormalization": 21, "RoiAlign": 16}


def read_functions(definitions: Sequence[Definition]) -> list[onnx.FunctionProto]:
    found: dict[tuple[str, str, str], onnx.FunctionProto] = {}
    for definition in definitions:
        functions = _parse(definition).functions
        if not functions:
            raise InputError(f"--define: {definition.name} holds no ONNX function.")
        for function in functions:
            if found.setdefault(_key(function), function) != function:
                raise InputError(f"--define: {function.domain}.{function.name} is defined twice.")
    return list(found.values())


def merged_definitions(definitions: Sequence[Definition]) -> bytes:
    """As one ONNX model, for an artifact to keep."""
    return onnx.ModelProto(ir_version=10, functions=read_functions(definitions)).SerializeToString()


def add_functions(model: onnx.ModelProto, definitions: Sequence[Definition]) -> None:
    """They take the place of the model's own functions of the same names."""
    functions, versions = (
        read_functions(definitions),
        {x.domain: x.version for x in model.opset_import},
    )
    for function in functions:
        own = {imported.domain: imported for imported in function.opset_import}
        if "" in own and "" in versions:
            _require_same_meaning(function, own[""].version, versions[""])
        for domain in own.keys() & versions.keys():
            own[domain].version = versions[domain]
    kept = [function for function in model.functions if _key(function) not in map(_key, functions)]
    model.ClearField("functions")
    model.functions.extend([*kept, *functions])
    defined = {_key(function): function for function in functions}
    for node in _with_nested(n for body in (model.graph, *model.functions) for n in body.node):
        if called := defined.get((node.domain, node.op_type, node.overload)):
            _require_declared(node, called)


def _with_nested(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    found = list(nodes)
    for node in found:
        found += [inner for attribute in node.attribute for inner in attribute.g.node]
    return found


def _require_declared(call: onnx.NodeProto, function: onnx.FunctionProto) -> None:
    """Inlining would drop an attribute that the function lacks, and the result would be wrong."""
    declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
    if unknown := [given.name for given in call.attribute if given.name not in declared]:
        raise InputError(
            f"--define: the model gives {function.name} the attribute {unknown[0]}. "
            f"Declare it: {function.name} <{', '.join([*sorted(declared), *unknown])}> (...)."
        )


def _key(function: onnx.FunctionProto) -> tuple[str, str, str]:
    return function.domain, function.name, function.overload


def _parse(definition: Definition) -> onnx.ModelProto:
    try:
        if definition.name.endswith(".onnx"):
            return onnx.load_from_string(definition.content)
        text = definition.content.decode("utf-8-sig")
        return onnx.parser.parse_model(text if "ir_version" in text else _EMPTY_MODEL + text)
    except UnicodeDecodeError as error:
        raise InputError(
            f"--define: {definition.name} is not UTF-8 text, or named .onnx."
        ) from error
    except (DecodeError, onnx.parser.ParseError) as error:
        detail = error.args[0].decode() if isinstance(error.args[0], bytes) else str(error)
        detail = detail.replace(_EMPTY_MODEL, "")
        raise InputError(f"--define: cannot read {definition.name}: {detail}") from error


def _require_same_meaning(function: onnx.FunctionProto, written_in: int, opset: int) -> None:
    """A model has one opset, in which the function's nodes will be read."""
    for node in _with_nested(function.node):
        op = node.op_type
        is_standard = node.domain == "" and op != "Constant" and onnx.defs.has(op, written_in)
        if is_standard and not _means_the_same(node, written_in, opset):
            raise InputError(
                f"--define: {function.name} is written in opset {written_in}, and its {op} is "
                f"absent or different in the model's opset {opset}. Write it in opset {opset}."
            )


def _means_the_same(node: onnx.NodeProto, *opsets: int) -> bool:
    op, given = node.op_type, {attribute.name: attribute for attribute in node.attribute}
    if not onnx.defs.has(op, opsets[1]) or min(opsets) < _REDEFINED.get(op, 0) <= max(opsets):
        return False
    old, new = (onnx.defs.get_schema(op, opset) for opset in opsets)
    is_last_axis = "axis" in given and given["axis"].i == -1  # There, all Softmaxes agree.
    names = ([x.name for x in schema.inputs][: len(node.input)] for schema in (old, new))
    defaults = (
        {
            n: schema.attributes[n].default_value
            for n in old.attributes.keys() & new.attributes.keys()
        }
        for schema in (old, new)
    )
    return (
        given.keys() <= new.attributes.keys()
        and operator.eq(*names)
        and (operator.eq(*defaults) or is_last_axis)
    )
