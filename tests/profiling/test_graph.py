import itertools
import re
import shutil
from xml.etree import ElementTree

import graphviz
import pytest
import torch
from oracle import AWKWARD_NAMES, awkwardly_named, rows, tower
from torch import nn

import memfit

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def drawn(model, x):
    """Each node with its colour, and the edges by op."""
    nodes = []
    source = memfit.graph(model, x, node_label=nodes.append).source
    names, colours = zip(*re.findall(r'(n\d+) \[.*fillcolor="(#\w+)"', source), strict=True)
    ops = {name: node.op for name, node in zip(names, nodes, strict=True)}
    edges = [(ops[tail], ops[head]) for tail, head in re.findall(r"(n\d+) -> (n\d+)", source)]
    return list(zip(nodes, colours, strict=True)), edges


def test_one_storage_has_one_colour():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten())
    nodes, edges = drawn(model, torch.randn(2, 3, 8, 8))
    batch_norm = "cudnn_batch_norm" if model[1].weight.is_cuda else "native_batch_norm"
    ops = ["input", "convolution", batch_norm, "relu_", "view", "output"]
    assert [node.op for node, _ in nodes] == ops
    assert [node.module for node, _ in nodes] == ["", "0", "1", "2", "3", ""]
    assert edges == list(itertools.pairwise(ops))
    colours = [colour for _, colour in nodes]
    assert len(set(colours[:3])) == 3
    assert len(set(colours[2:])) == 1


def test_a_write_through_a_view_is_an_edge():
    def patch(x):
        y = x.exp()
        y[0].sin_()
        return y.cos()

    with torch.no_grad():
        assert ("sin_", "cos") in drawn(patch, torch.ones(2, 2))[1]


def test_what_becomes_of_each_tensor_shows():
    model, x = tower(depth=4), rows()
    before, edges = drawn(model, x)
    after, same_edges = drawn(memfit.optimize(model, budget="min"), x)
    assert edges == same_edges
    assert len({colour for _, colour in before}) == len({node.storage for node, _ in before})
    assert {node.form for node, _ in before} == {"", "kept"}
    assert "recomputed" in {node.form for node, _ in after}


@needs_dot
def test_names_and_labels_stay_text():
    model, x = awkwardly_named(), torch.ones(2, 4)
    label = '<<b>&amp; "{a|b}" \\N>'
    diagram = memfit.graph(model, x, node_label=lambda node: label, node_attrs={"xlabel": "<i>"})
    picture = ElementTree.fromstring(diagram.pipe(format="svg"))
    texts = {element.text for element in picture.findall(".//{*}text")}
    assert texts == {label, "<i>", *AWKWARD_NAMES.values()}


def test_attributes_by_node():
    def attributes(node):
        return {"shape": "ellipse"} if node.op == "gelu" else None

    assert memfit.graph(tower(depth=3), rows(), node_attrs=attributes).source.count("ellipse") == 3
    with pytest.raises(TypeError, match="function of a node"):
        memfit.graph(tower(), rows(), node_label="op")


def test_without_dot_only_drawing_fails(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    diagram = memfit.graph(nn.Linear(2, 2), torch.ones(2))
    assert isinstance(diagram, graphviz.Digraph)
    diagram.save(tmp_path / "graph.dot")
    with pytest.raises(graphviz.ExecutableNotFound, match="apt install graphviz"):
        diagram.pipe(format="svg")
