"""Streams, graphs and memory on a GPU."""

import pytest
import torch
from nybble import ops
from torch_support import delta_inputs, random_weight, triangles

pytestmark = pytest.mark.gpu
BUSY_CYCLES = 100_000_000


def linear_call(tokens):
    layer = ops.Linear(8192, 1024, random_weight("nvfp4", 1024, 8192), device="cuda")
    x = torch.randn(tokens, 8192, device="cuda").bfloat16()
    return x, lambda: layer(x)


def delta_call(length):
    inputs = delta_inputs("cuda", 1, length)
    inputs["use_qk_l2norm_in_kernel"] = True
    return inputs["v"], lambda: ops.chunk_gated_delta_rule(**inputs)[0]


def solve_call():
    a = triangles("cuda", [0, 200], 4, 64)[0]
    return a, lambda: ops.solve_tril(a)


CALLS = {
    **{f"linear{tokens}": lambda tokens=tokens: linear_call(tokens) for tokens in (1, 8, 64, 4096)},
    "recurrent": lambda: delta_call(1),
    "chunked": lambda: delta_call(300),
    "solve_tril": solve_call,
}


@pytest.mark.parametrize("name", CALLS)
def test_runs_on_the_current_stream_without_waiting_for_it(name):
    tensor, call = CALLS[name]()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = call()
        right = tensor.clone()
        tensor.zero_()
        call()  # The allocator now has a block for the result.
        stream.synchronize()
        torch.cuda._sleep(BUSY_CYCLES)
        tensor.copy_(right)
        got = call()
        assert not stream.query()
        assert torch.equal(got, expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_graph_reads_its_inputs_where_they_lie(name):
    tensor, call = CALLS[name]()
    before = call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    for _ in range(2):
        tensor.mul_(0.75)
        graph.replay()
        assert torch.equal(out, call())
        assert not torch.equal(out, before)


def test_a_graph_follows_new_lengths():
    inputs = delta_inputs("cuda", 1, 500, sequences=3)
    starts = torch.tensor([0, 100, 200, 500], device="cuda")
    inputs |= {"cu_seqlens": starts, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    ops.chunk_gated_delta_rule(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = ops.chunk_gated_delta_rule(**inputs)
    starts.copy_(torch.tensor([0, 499, 500, 500]))
    graph.replay()
    assert all(map(torch.equal, results, ops.chunk_gated_delta_rule(**inputs)))


def test_graphs_of_one_stream_may_run_at_once():
    calls = [linear_call(64)[1] for _ in range(3)]
    expected = [call() for call in calls]
    graphs, results = [torch.cuda.CUDAGraph() for _ in calls], []
    for graph, call in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            results.append([call() for _ in range(50)])
    torch.cuda.synchronize()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    for outs, right in zip(results, expected, strict=True):
        assert all(torch.equal(out, right) for out in outs)


def test_a_first_call_inside_a_capture_says_what_to_do():
    inputs = delta_inputs("cuda", 1, 4, key_heads=7, heads=7)
    with pytest.raises(RuntimeError, match="once before the capture"):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            inputs["g"].neg_()
            ops.chunk_gated_delta_rule(**inputs)


def extra_memory(call):
    call()
    torch.cuda.reset_peak_memory_stats()
    result = call()
    assert result.numel() > 0
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def test_the_delta_rule_needs_under_128_mib_and_solve_tril_nothing():
    q, v = (torch.randn(1, 32768, n, 128, device="cuda", dtype=torch.bfloat16) for n in (16, 48))
    gates = torch.rand(1, 32768, 48, device="cuda")
    rule = ops.chunk_gated_delta_rule
    assert 0 < extra_memory(lambda: rule(q, q, v, -gates, gates)[0]) < 128 << 20
    a = torch.zeros(1, 8192, 48, 64, device="cuda")
    assert extra_memory(lambda: ops.solve_tril(a)) == 0
