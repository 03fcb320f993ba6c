"""Detection of operators that were exported in training mode.

The graph is inspected instead of run, because stochastic depth can give the same result on many consecutive runs.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, inliner, numpy_helper

from dicom_ai.errors import DicomAiError

# Every random operator of the ONNX standard has a seed. Setting it fixes the sequence of runs, not each run's result.
_RANDOM_OPERATORS = frozenset(schema.name for schema in defs.get_all_schemas() if "seed" in schema.attributes)
_EXPORT_ADVICE = "Export the network in inference mode (in PyTorch, call eval() first), and import it again."


class _Scope:
    """The values that the nodes of one graph can refer to. A subgraph also sees those of its parent."""

    def __init__(self, graph: GraphProto, parent: _Scope | None = None) -> None:
        self._parent = parent
        self._producers: dict[str, NodeProto | TensorProto | None] = {value.name: None for value in graph.input}
        self._producers |= {tensor.name: tensor for tensor in graph.initializer}
        self._producers |= {name: node for node in graph.node for name in node.output if name}

    def find_producer(self, name: str) -> tuple[NodeProto | TensorProto | None, _Scope]:
        """Return the node or initializer that defines `name`, or None for a graph input, and the scope that has it."""
        if name not in self._producers and self._parent:
            return self._parent.find_producer(name)
        return self._producers.get(name), self

    def find_constant(self, name: str) -> TensorProto | None:
        """Return the stored tensor that `name` is a copy or a cast of, or None if the value is computed."""
        scope, visited_names = self, set()
        while name not in visited_names:  # an invalid graph may have a cycle
            visited_names.add(name)
            producer, scope = scope.find_producer(name)
            if not isinstance(producer, NodeProto):
                return producer
            if producer.op_type == "Constant" and producer.attribute:
                value = helper.get_attribute_value(producer.attribute[0])
                return value if isinstance(value, TensorProto) else numpy_helper.from_array(np.asarray(value))
            if producer.op_type not in ("Identity", "Cast", "CastLike") or not producer.input:
                break
            name = producer.input[0]
        return None

    def evaluate_flag(self, name: str) -> bool | None:
        """Return whether the constant `name` is nonzero, or None if the value is computed."""
        tensor = self.find_constant(name)
        return None if tensor is None else bool(numpy_helper.to_array(tensor).any())


def check_inference_mode(model: ModelProto, output_names: Iterable[str]) -> None:
    """Raise DicomAiError if one of the `output_names` of `model` depends on a random or training-mode operator."""
    if model.functions:
        model = inliner.inline_local_functions(model)
    nodes = list(_walk_dependencies(_Scope(model.graph), output_names))
    for function in model.functions:  # the inliner skips a function whose opset differs from the model's
        scope = _Scope(GraphProto(node=function.node))
        nodes += _walk_dependencies(scope, function.output)
    for node, scope in nodes:
        if _is_random(node, scope):
            raise DicomAiError(
                f"The model is not deterministic: its output depends on the random {_describe_node(node)}, as with "
                f"dropout or stochastic depth in training mode. {_EXPORT_ADVICE}"
            )
    for node, scope in nodes:
        if _ignores_running_statistics(node, scope):
            raise DicomAiError(
                f"The {_describe_node(node)} is in training mode, so it normalises by each image's statistics instead "
                f"of the trained ones. {_EXPORT_ADVICE}"
            )


def _walk_dependencies(scope: _Scope, output_names: Iterable[str]) -> Iterator[tuple[NodeProto, _Scope]]:
    """Yield each node on which `output_names` depend, including those in subgraphs, with its scope."""
    pending = [(scope, name) for name in output_names]
    visited = set()
    while pending:
        scope, name = pending.pop()
        node, scope = scope.find_producer(name)
        if not isinstance(node, NodeProto) or (scope, id(node)) in visited:
            continue
        visited.add((scope, id(node)))
        yield node, scope
        pending += [(scope, name) for name in node.input]
        for subgraph in _list_reachable_subgraphs(node, scope):
            child_scope = _Scope(subgraph, scope)
            pending += [(child_scope, value.name) for value in subgraph.output]


def _list_reachable_subgraphs(node: NodeProto, scope: _Scope) -> list[GraphProto]:
    """Return the subgraphs of `node`, except the branch of an `If` that a constant condition disables."""
    subgraphs = {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}
    if node.op_type == "If" and node.input and (condition := scope.evaluate_flag(node.input[0])) is not None:
        subgraphs.pop("else_branch" if condition else "then_branch", None)
    return list(subgraphs.values())


def _is_random(node: NodeProto, scope: _Scope) -> bool:
    if node.op_type != "Dropout":
        return node.op_type in _RANDOM_OPERATORS
    _, ratio, training_mode, *_ = [*map(str, node.input), "", "", ""]  # an omitted input has an empty name
    return bool(training_mode) and False not in (scope.evaluate_flag(training_mode), scope.evaluate_flag(ratio))


def _ignores_running_statistics(node: NodeProto, scope: _Scope) -> bool:
    """Return whether `node` is a batch norm in training mode that has a stored running mean.

    A batch norm with `track_running_stats=False` has none, and behaves identically in both modes.
    """
    if node.op_type != "BatchNormalization":
        return False
    has_training_flag = any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)
    is_training = has_training_flag or any(node.output[1:])  # before opset 14, the extra outputs select the mode
    return is_training and any(scope.find_constant(name) is not None for name in node.input[3:4])


def _describe_node(node: NodeProto) -> str:
    return f"{node.op_type} node '{node.name or node.output[0]}'"
