"""Capturing, building and launching graphs."""

from workbench.dropin.programs.calls import copies, launches, streams
from workbench.dropin.programs.calls.registry import Int, load, serves, store
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.graphs import Action, Executable, Graph
from workbench.dropin.programs.status import Status, require
from workbench.dropin.timeline import Stream

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_NOT_CAPTURING, _ACTIVE, _INVALIDATED = range(3)  # cudaStreamCaptureStatus
_TOPOLOGY_CHANGED = 2  # of cudaGraphExecUpdateResult


def _graph(context: Context, handle: int) -> Graph:
    require(handle in context.graphs)
    return context.graphs[handle]


def _executable(context: Context, handle: int) -> Executable:
    require(handle in context.executables)
    return context.executables[handle]


def _keep(context: Context, out: int, graph: Graph) -> None:
    store(out, "P", handle := next(context.handles))
    context.graphs[handle] = graph


def _nodes(graph: Graph, address: int, count: int) -> tuple[int, ...]:
    nodes = load(address, f"{count}P") if count else ()
    require(all(node in graph.actions for node in nodes))
    return nodes


@serves("cudaStreamBeginCapture")
def begin_capture(context: Context, stream: Stream, mode: Int) -> None:
    context.captures.begin(stream, is_relaxed=mode == _RELAXED)


@serves("cudaStreamEndCapture")
def end_capture(context: Context, stream: Stream, out: int) -> None:
    store(out, "P", 0)
    _keep(context, out, context.captures.end(stream))


@serves("cudaStreamIsCapturing")
def is_capturing(context: Context, stream: Stream, out: int) -> None:
    position = context.captures.positions.get(stream)
    store(out, "i", _NOT_CAPTURING if not position else _ACTIVE if position.capture.is_valid else _INVALIDATED)


@serves("cudaGraphCreate")
def create(context: Context, out: int) -> None:
    _keep(context, out, Graph())


@serves("cudaGraphClone")
def clone(context: Context, out: int, graph: int) -> None:
    _keep(context, out, _graph(context, graph).copy())


@serves("cudaGraphDestroy")
def destroy(context: Context, graph: int) -> None:
    require(context.graphs.pop(graph, None))


@serves("cudaGraphGetNodes")
def get_nodes(context: Context, graph: int, out: int, count_out: int) -> None:
    nodes = [*_graph(context, graph).actions]
    if out:
        [room] = load(count_out, "N")
        nodes = nodes[:room]
        store(out, f"{room}P", *nodes, *[0] * (room - len(nodes)))
    store(count_out, "N", len(nodes))


def _add(context: Context, out: int, handle: int, dependencies: int, count: int, action: Action) -> None:
    graph = _graph(context, handle)
    store(out, "P", context.add_node(graph, action, _nodes(graph, dependencies, count)))


@serves("cudaGraphAddEmptyNode")
def add_empty(context: Context, out: int, graph: int, dependencies: int, count: int) -> None:
    _add(context, out, graph, dependencies, count, lambda _: None)


@serves("cudaGraphAddKernelNode")
def add_kernel(context: Context, out: int, graph: int, dependencies: int, count: int, parameters: int) -> None:
    _add(context, out, graph, dependencies, count, launches.kernel_node(context, parameters))


@serves("cudaGraphAddMemcpyNode")
def add_copy(context: Context, out: int, graph: int, dependencies: int, count: int, parameters: int) -> None:
    _add(context, out, graph, dependencies, count, copies.copying_3d(context, parameters))


@serves("cudaGraphAddMemcpyNode1D")
def add_linear_copy(
    context: Context, out: int, graph: int, dependencies: int, count: int, to: int, source: int, size: int, kind: Int
) -> None:
    _add(context, out, graph, dependencies, count, lambda x: copies.copy_in_stream(context, to, source, size, kind, x))


@serves("cudaGraphAddMemsetNode")
def add_fill(context: Context, out: int, graph: int, dependencies: int, count: int, parameters: int) -> None:
    _add(context, out, graph, dependencies, count, copies.fill_node(context, parameters))


@serves("cudaGraphAddHostNode")
def add_host(context: Context, out: int, graph: int, dependencies: int, count: int, parameters: int) -> None:
    function, data = load(parameters, "PP")
    _add(context, out, graph, dependencies, count, lambda x: streams.run_host_function(context, x, function, data))


@serves("cudaGraphAddChildGraphNode")
def add_child(context: Context, out: int, graph: int, dependencies: int, count: int, child: int) -> None:
    _add(context, out, graph, dependencies, count, Executable(_graph(context, child), context.timeline).run)


@serves("cudaGraphAddDependencies")
def add_dependencies(context: Context, handle: int, earlier: int, later: int, _edge_data: int, count: int) -> None:
    graph = _graph(context, handle)
    for first, second in zip(_nodes(graph, earlier, count), _nodes(graph, later, count), strict=True):
        graph.dependencies[second].add(first)


@serves("cudaGraphInstantiate", "cudaGraphInstantiateWithFlags")
def instantiate(context: Context, out: int, graph: int) -> None:
    executable = Executable(_graph(context, graph), context.timeline)
    store(out, "P", handle := next(context.handles))
    context.executables[handle] = executable


@serves("cudaGraphExecDestroy")
def destroy_executable(context: Context, executable: int) -> None:
    require(context.executables.pop(executable, None))


@serves("cudaGraphExecKernelNodeSetParams")
def update_kernel(context: Context, executable: int, node: int, parameters: int) -> None:
    actions = _executable(context, executable).graph.actions
    require(node in actions)
    actions[node] = context.from_here(launches.kernel_node(context, parameters))


@serves("cudaGraphExecUpdate")
def update(context: Context, executable: int, graph: int, out: int) -> None:
    old, new = _executable(context, executable).graph, _graph(context, graph)
    is_alike = old.shape() == new.shape()
    store(out, "iPP", 0 if is_alike else _TOPOLOGY_CHANGED, 0, 0)
    require(is_alike, Status.GRAPH_UPDATE_FAILURE)
    old.actions = dict(zip(old.actions, new.actions.values(), strict=True))


@serves("cudaGraphUpload")
def upload(context: Context, executable: int, stream: Stream) -> None:
    _executable(context, executable)


@serves("cudaGraphLaunch")
def launch(context: Context, executable: int, stream: Stream) -> None:
    context.issue(stream, _executable(context, executable).run)
