"""Exports a model as an ONNX graph from encoded inputs to class probabilities, with its scaling and trees."""

import json
from collections.abc import Callable
from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fedids.core.errors import FedidsError, import_extra
from fedids.core.storage import write_file
from fedids.features.inputs import positions
from fedids.features.scaling import LIMIT, Scaling
from fedids.features.sequences import NO_FLOW
from fedids.models.ensemble import LEAST_VOTE, TIE_BREAK, Ensemble
from fedids.models.forest import LEAVES, Forest
from fedids.models.model import Model, Predictor, View
from fedids.models.networks import KERNEL
from fedids.models.trees import FLOOR, NO_GROUP, TINY, Trees, membership

_OPSETS, _IR_VERSION = {"": 17, "ai.onnx.ml": 3}, 8


class _Graph:
    """Builds a graph. A call with an operator and its inputs (names or constants) adds a node, and returns
    its output's name.
    """

    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        outputs = outputs or (f"{operator}{len(self.nodes)}",)
        self.nodes.append(self.onnx.helper.make_node(operator, names, outputs, **attributes))
        return outputs[-1]

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


def export_onnx(model: Model, path: Path | str) -> None:
    if model.architecture.kind not in _NETWORKS:
        raise FedidsError(
            f"a {model.architecture.kind} model cannot be exported; only {' and '.join(_NETWORKS)} can"
        )
    view = model.view(model.features)
    graph, network = _Graph(), model.architecture
    helper, tensor = graph.onnx.helper, graph.onnx.TensorProto
    width = sum(feature.width for feature in view.features)
    inputs = [helper.make_tensor_value_info("inputs", tensor.FLOAT, ["flows", width])]
    values, rows = _scale(graph, view.scaling, "inputs"), "flows"
    if network.reads_sequences:
        rows = "scored"
        inputs.append(helper.make_tensor_value_info("sequences", tensor.INT64, [rows, network.steps]))
        # A row of zeros goes last, which is where the index of no flow points.
        values = graph("Gather", graph("Pad", values, [0, 0, -NO_FLOW, 0]), "sequences")
    probabilities = _answer(graph, view, values)
    flows = "inputs"
    if view.trees and network.reads_sequences:  # A sequence ends in the flow that is scored.
        flows = graph("Gather", flows, graph("Gather", "sequences", network.steps - 1, axis=1))
    for trees in view.trees:
        probabilities = _revise(graph, trees, probabilities, flows)
    graph("Identity", probabilities, outputs=("probabilities",))

    output = helper.make_tensor_value_info("probabilities", tensor.FLOAT, [rows, len(model.classes)])
    exported = helper.make_model(
        helper.make_graph(graph.nodes, "fedids", inputs, [output], graph.constants),
        producer_name="fedids",
        opset_imports=[
            helper.make_opsetid(name, _OPSETS[name]) for name in sorted({n.domain for n in graph.nodes})
        ],
        ir_version=_IR_VERSION,
    )
    features = json.dumps([asdict(feature) for feature in view.features])
    helper.set_model_props(
        exported, {"features": features, "classes": json.dumps(model.classes), "sha256": model.hash}
    )
    graph.onnx.checker.check_model(exported, full_check=True)
    write_file(Path(path), exported.SerializeToString())


def _answer(graph: _Graph, view: View, values: str) -> str:
    """Add the nodes that turn scaled inputs into probabilities, before any trees."""
    if view.ensemble:
        answers = [_answer(graph, candidate, values) for candidate in view.candidates]
        return _union(graph, view.ensemble, answers, view.predictor.architecture.classes)
    network = _NETWORKS[view.predictor.architecture.kind]
    probabilities = graph("Softmax", network(graph, view.predictor, values))
    if not view.common:
        return probabilities
    fewer = graph("Gather", values, positions(view.common.features, view.features), axis=-1)
    second = graph("Softmax", network(graph, view.common.predictor, fewer))
    lower = graph("Less", *(graph("Gather", answer, [0], axis=1) for answer in (second, probabilities)))
    return graph("Where", lower, second, probabilities)


def _union(graph: _Graph, ensemble: Ensemble, answers: list[str], classes: int) -> str:
    own_benign = [graph("Gather", answer, [0], axis=1) for answer in answers]
    benign, terms = graph("Min", *compress(own_benign, ensemble.admitted)), []
    for answer, own, used, vote in zip(answers, own_benign, ensemble.admitted, ensemble.votes, strict=True):
        attacks = graph("Gather", answer, np.arange(1, classes), axis=1)
        flagged = graph("Less", graph("Max", own, benign), np.float32(0.5))
        terms.append(graph("Mul", attacks, used * vote * TIE_BREAK))
        terms.append(graph("Mul", graph("Hardmax", attacks), graph("Where", flagged, vote, np.float32(0))))
    families = graph("Sum", LEAST_VOTE, *terms)
    factor = graph("Div", graph("Sub", np.float32(1), benign), graph("ReduceSum", families, [1]))
    return graph("Concat", benign, graph("Mul", families, factor), axis=1)


def _scale(graph: _Graph, scaling: Scaling, values: str) -> str:
    logged = graph(
        "Mul", graph("Sign", values), graph("Log", graph("Add", graph("Abs", values), np.float32(1)))
    )
    values = graph("Where", scaling.log.astype(bool), logged, values)
    values = graph("Mul", graph("Sub", values, scaling.shift), scaling.scale)
    fitted = (scaling.log == 0) & ((scaling.shift != 0) | (scaling.scale != 1))
    limits = np.where(fitted, LIMIT, np.inf).astype(np.float32)
    values = graph("Max", graph("Min", values, limits), -limits)
    return values if scaling.projection is None else graph("MatMul", values, scaling.projection)


def _revise(graph: _Graph, trees: Trees, probabilities: str, flows: str) -> str:
    members, before = membership(trees.groups), graph("Add", probabilities, TINY)
    old = graph("MatMul", before, members)
    total = graph("ReduceSum", old, [1])
    sure = graph("Gather", trees.sure, graph("ArgMax", probabilities, axis=1))
    unsure = graph("Less", graph("Div", graph("ReduceMax", old, axes=[1]), total), sure)
    start = graph("Mul", graph("Log", graph("Add", old, FLOOR)), trees.trust)
    shares = graph("Softmax", graph("Add", start, _forest(graph, trees.forest, flows, members.shape[1])))
    factors = graph("MatMul", graph("Div", graph("Mul", shares, total), old), members.T)
    after = graph("Mul", before, graph("Where", trees.groups == NO_GROUP, np.float32(1), factors))
    return graph("Where", unsure, after, probabilities)


def _forest(graph: _Graph, forest: Forest, flows: str, width: int) -> str:
    nodes: list[tuple[int, int, str, int, float, int, int]] = []
    leaves: list[tuple[int, int, int, float]] = []

    def number(tree: int, low: int, high: int) -> int:
        """Return the number of the node whose leaves run from `low` to `high`.

        Splits are numbered before leaves.
        """
        splits = low + np.flatnonzero(forest.first[tree, low:high] == low)
        return int(splits[-1]) if len(splits) else LEAVES + low

    def add(tree: int, low: int, high: int) -> None:
        node = number(tree, low, high)
        if node >= LEAVES:
            nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0))
            leaves.append((tree, node, int(forest.outputs[tree]), float(forest.values[tree, low])))
            return
        test = int(forest.inputs[tree, node]), float(forest.thresholds[tree, node])
        nodes.append((tree, node, "BRANCH_LEQ", *test, number(tree, low, node), number(tree, node + 1, high)))
        add(tree, low, node)
        add(tree, node + 1, high)

    for tree in range(len(forest.outputs)):
        add(tree, 0, LEAVES - 1)
    of_nodes = ("treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids")
    of_leaves = ("treeids", "nodeids", "ids", "weights")
    columns: dict[str, Any] = {
        f"{kind}_{name}": column
        for kind, names, rows in (("nodes", of_nodes, nodes), ("target", of_leaves, leaves))
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }
    return graph("TreeEnsembleRegressor", flows, domain="ai.onnx.ml", n_targets=width, **columns)


def _dense(graph: _Graph, predictor: Predictor, layer: str, values: str) -> str:
    weights = predictor.weights
    return graph("Add", graph("MatMul", values, weights[f"{layer}.weight"]), weights[f"{layer}.bias"])


def _mlp(graph: _Graph, predictor: Predictor, values: str) -> str:
    *hidden, output = dict.fromkeys(name.partition(".")[0] for name in predictor.architecture.shapes)
    for layer in hidden:
        values = graph("Relu", _dense(graph, predictor, layer, values))
    return _dense(graph, predictor, output, values)


def _cnn_lstm(graph: _Graph, predictor: Predictor, values: str) -> str:
    network, weights = predictor.architecture, predictor.weights
    channels, units = network.hidden
    if not network.reads_sequences:
        values = graph("Mul", graph("Unsqueeze", values, [1]), predictor.step_of_input.T)
    embedded = graph("Transpose", graph("Relu", _dense(graph, predictor, "input", values)), perm=[0, 2, 1])
    kernel = weights["convolution.weight"].reshape(KERNEL, channels, channels).transpose(2, 1, 0)
    convolved = graph(
        "Relu", graph("Conv", embedded, kernel, weights["convolution.bias"], pads=[KERNEL - 1, 0])
    )

    # Our gates are in the order input, forget, output, cell. ONNX wants input, output, forget, cell.
    order = np.arange(4 * units).reshape(4, units)[[0, 2, 1, 3]].ravel()
    from_input, from_hidden = np.split(weights["lstm.weight"].T[np.newaxis, order], [channels], axis=2)
    bias = np.pad(weights["lstm.bias"][order], (0, 4 * units))[np.newaxis]
    steps = graph("Transpose", convolved, perm=[2, 0, 1])
    outputs = ("", f"hidden{len(graph.nodes)}")
    hidden = graph("LSTM", steps, from_input, from_hidden, bias, outputs=outputs, hidden_size=units)
    return _dense(graph, predictor, "output", graph("Squeeze", hidden, [0]))


_NETWORKS: dict[str, Callable[[_Graph, Predictor, str], str]] = {"mlp": _mlp, "cnn-lstm": _cnn_lstm}
