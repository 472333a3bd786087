"""Where tensors count as lying while Dynamo traces a function. It sees the CPU tensors that are really there.

A graph's inputs have their marks, which its guards then test. A move or a factory adds a node that names a place. Any
other node is on the device if one of its operands is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import ConstantVariable, TensorVariable

from workbench.dropin.residence import CUDA, following_its_inputs, is_on_device, resettle

_KEY = "workbench_is_on_device"
_NAMING_A_PLACE = (str, torch.device, Tensor)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _on_device(tensor: Tensor) -> Tensor:
    return tensor


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _on_host(tensor: Tensor) -> Tensor:
    return tensor


def traced(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """What Dynamo records of a call that the mode has taken. It traces this function too."""
    if function is Tensor.cuda or function is Tensor.cpu:
        to_device = function is Tensor.cuda
        return args[0] if args[0].is_cuda == to_device else _lying(args[0].clone(), to_device)
    is_move = function is Tensor.to or function is Tensor.type_as
    named = [x for x in (keywords.get("device"), *(args[1:] if is_move else ())) if isinstance(x, _NAMING_A_PLACE)]
    if not named:
        return function(*args, **keywords)
    to_device = named[0].is_cuda if isinstance(named[0], Tensor) else _is_cuda(named[0])
    result = function(*map(_as_cpu, args), **{name: _as_cpu(value) for name, value in keywords.items()})
    if is_move and args[0].is_cuda != to_device:
        result = result.clone()
    return _lying(result, to_device) if isinstance(result, Tensor) else result


def _as_cpu(value: Any) -> Any:
    return "cpu" if _is_cuda(value) else value


def _is_cuda(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _lying(tensor: Tensor, on_device: bool) -> Any:
    return _on_device(tensor) if on_device else _on_host(tensor)


@functools.cache
def _guard(expected: bool) -> Callable[[Any, Any], None]:
    def place(builder: Any, guard: Any) -> None:
        about = [f"{guard.name} is {'' if expected else 'not '}on the device"]
        builder.get_guard_manager(guard).add_lambda_guard(lambda x: is_on_device([x]) == expected, about, None)

    return place


def _settle(graph: Any, otherwise: bool = False) -> None:
    """Notes in each node whether it is on the device. `otherwise` is for a subgraph's inputs, which have no values."""
    for node in graph.nodes:
        if _KEY in node.meta:
            continue
        if node.op != "placeholder":
            follows = any(operand.meta.get(_KEY) for operand in node.all_input_nodes)
            node.meta[_KEY] = node.target is _on_device or (follows and node.target is not _on_host)
        elif not isinstance(node.meta.get("example_value"), Tensor):
            node.meta[_KEY] = False
        elif (given := node.meta.get("grapharg")) is None:
            node.meta[_KEY] = otherwise
        else:
            node.meta[_KEY] = is_on_device([given.example])
            if given.source and not given.pass_arg_as_tensor:
                install_guard(given.source.make_guard(_guard(node.meta[_KEY])))


def _is_on_device(tensor: Any, tracer: Any) -> bool:
    _settle(root := tracer.output.root_tracer.graph)
    _settle((node := tensor.as_proxy().node).graph, any(x.meta[_KEY] for x in root.nodes))
    return bool(node.meta[_KEY])


def _answering(name: str, on_device: Any) -> None:
    """Makes a traced tensor's attribute a constant if the tensor is on the device."""
    original = getattr(TensorVariable, f"method_attr_{name}", lambda *_: None)

    def attribute(tensor: Any, tracer: Any) -> Any:
        # Where the mode is off, nothing would turn this device back into the CPU for a factory.
        is_safe = name != "device" or tracer.symbolic_torch_function_state.in_torch_function_mode()
        if is_safe and _is_on_device(tensor, tracer):
            return ConstantVariable.create(on_device)
        return original(tensor, tracer)

    setattr(TensorVariable, f"method_attr_{name}", attribute)


def install() -> None:
    for name, on_device in {"device": CUDA, "is_cuda": True, "is_cpu": False}.items():
        _answering(name, on_device)
    compile_graph = OutputGraph.call_user_compiler

    def compile_placing(output: Any, module: Any, examples: Any) -> Any:
        _settle(module.graph)
        flags = [getattr(x, "meta", {}).get(_KEY) for x in module.graph.output_node().args[0]]
        # Inductor has FlexAttention in Triton just for a GPU's tensors, so such a graph runs operation by operation.
        is_eager = any(node.target is torch.ops.higher_order.flex_attention for node in module.graph.nodes)
        graph = module.forward if is_eager else compile_graph(output, module, examples)

        @functools.wraps(graph)
        def run(*args: Any) -> Any:
            results = graph(*args)
            with torch._C.DisableTorchFunction():
                resettle(results, ["device" if flag else "host" for flag in flags], args)
            return results

        return following_its_inputs(run)

    OutputGraph.call_user_compiler = compile_placing
