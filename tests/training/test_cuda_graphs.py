"""--compile on a GPU replays CUDA graphs. Without one, a stand-in checks what is copied in and out."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from copies import edited
from test_compile import MEMORY, POINT_MASS, PPG, READY, compare, ignore_rounding_in_adam, trace_only
from torch import nn

from onefile_rl.training import compiling, cuda_graphs

pytestmark = pytest.mark.slow


def insist_on_replays():
    def call(recording, inputs):
        outputs = real(recording, inputs)
        assert recording.can_record
        return outputs

    def devices_in(graph):
        assert real_devices_in(graph) == {"cuda"}
        return {"cuda"}

    ignore_rounding_in_adam()
    real, cuda_graphs.Recording.__call__ = cuda_graphs.Recording.__call__, call
    real_devices_in, compiling.devices_in = compiling.devices_in, devices_in


@pytest.mark.cuda
@pytest.mark.parametrize("flags", [(POINT_MASS,), (*MEMORY, "--hidden-size 16")])
@pytest.mark.scripts("ppo", "ppg")
def test_cuda_graphs_learn_what_eager_does(script, flags):
    flags += ("--cuda --no-tf32", script.optional(n_aux_grad_accum=2))
    assert compare(script, *flags, prepare=insist_on_replays)


FUNCTIONS = {  # and whether each can be replayed
    "changes its input": (lambda layer, x: layer(x.mul_(2)).detach() + torch.randn_like(x), True),
    "waits": (lambda layer, x: torch.normal(layer(x).detach(), x.abs()), False),
    "draws on the host": (lambda layer, x: layer(x).detach() * torch.rand(()), False),
    "leaves backward to its caller": (lambda layer, x: layer(x).sin(), False),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_the_same_as_its_weights_and_inputs_move(name):
    def results(function, layer):
        torch.manual_seed(0)
        seen = []
        for call in range(12):
            if call % 4 == 3:
                layer.weight.data = layer.weight.data + 1
            x = torch.randn(5, 3, device="cuda")
            seen += [x, function(layer, x)]
            if seen[-1].requires_grad:
                seen += torch.autograd.grad(seen[-1].sum(), layer.weight)
        return seen

    (function, is_replayed), layer = FUNCTIONS[name], nn.Linear(3, 3).cuda()
    expected = results(function, copy.deepcopy(layer))
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as spy:
        torch.testing.assert_close(results(compiling.Compiled(function), layer), expected, atol=1e-4, rtol=1e-4)
    assert spy.called or not is_replayed


class Graph:
    """Like a CUDA graph, it does no work as it records, and then works on the same tensors at each replay."""

    recording = None

    def replay(self):
        with torch.inference_mode(self.in_inference), torch.set_grad_enabled(self.has_grad):
            for place, x in zip(self.outputs, self.run(*self.inputs), strict=True):
                place.copy_(x)


def replay_on_the_cpu():
    @contextmanager
    def record(graph, **options):
        graph.in_inference, graph.has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        with mock.patch.object(Graph, "recording", graph):
            yield

    def replayed(run):
        def run_or_record(*inputs):
            if graph := Graph.recording:
                graph.run, graph.inputs, graph.outputs = run, inputs, [torch.empty_like(x) for x in latest]
                return graph.outputs
            latest[:] = run(*inputs)
            return list(latest)

        latest = []
        return cuda_graphs.replayed(run_or_record)

    trace_only()
    compiling.replayed, compiling.devices_in = replayed, lambda graph: {"cuda"}
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, record
    torch.cuda.get_sync_debug_mode = torch.cuda.set_sync_debug_mode = lambda *mode: 0


def test_replays_keep_results_and_gradients():
    script = edited((READY, f"{READY}        agent.actor[0].requires_grad_(False)\n"), source=PPG.path)
    graphs = compare(script, "--n-aux-grad-accum 2", prepare=replay_on_the_cpu)
    assert graphs == ["act", "gradient_step", *["backpropagate"] * 2]  # the second piece adds to a gradient


def differentiate_around_replays():
    replay_on_the_cpu()
    layer, compiled = nn.Linear(3, 1), compiling.Compiled(lambda x: 2 * x)
    for _ in range(8):
        y = layer(x := torch.randn(5, 3))
        assert compiled(x).equal(2 * x)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), layer.weight)[0][0], x.sum(0))


def test_an_input_of_a_replay_can_still_be_differentiated_through():
    PPG.run("--help", prepare=differentiate_around_replays)  # in a process of its own, as it replaces parts of torch
