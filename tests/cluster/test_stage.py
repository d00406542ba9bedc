"""What a node does with its run of blocks, in this process."""

from dataclasses import replace

import numpy as np
import pytest

import skerry
from skerry import SkerryError
from skerry.api.load_options import LoadOptions
from skerry.api.placing.devices import choose_devices
from skerry.api.sources import open_with_options
from skerry.api.starting.node_host import NodeHost
from skerry.backends.torch.ops import TorchOps
from skerry.cluster.splitting import Node
from skerry.executor import Chunk
from skerry.planning.placement import plan_limits
from tests.tiny import save_tiny


def test_an_accelerator_that_was_only_found_is_checked_on_the_nodes_own_blocks(tmp_path, monkeypatch):
    save_tiny(tmp_path, "granitemoe")
    opened = open_with_options(tmp_path, LoadOptions(cluster="127.0.0.1:6379", context=64))
    found = replace(choose_devices("cpu:1", "auto", 1, {}), automatic=True)
    monkeypatch.setattr(type(found), "suiting", lambda devices, decoder: devices)

    def started(blocks):
        host = NodeHost(opened, replace(opened.cluster, devices=lambda: found), Node("", "a", "", "", 1, None))
        return host.start(plan_limits(host.prepare(blocks, 64)))[0]

    state, chunks = None, [Chunk([5, 6, 7], 0, [0], 3)]
    for blocks in (range(1), range(1, 3)):
        state = started(blocks).run(chunks, state)
    with skerry.load(tmp_path, threads=1) as model:
        np.testing.assert_allclose(state, model.logits([5, 6, 7]), atol=0.02)

    experts = TorchOps.experts  # the reference has a method of its own, which comes here for one expert at a time
    monkeypatch.setattr(
        TorchOps, "experts", lambda ops, x, routes, some: experts(ops, x, routes, some) * some.gate.weight.shape[0]
    )
    with pytest.raises(SkerryError, match=r"failed its check.*block 1 .*--device cpu"):
        started(range(1, 2))
