"""Takes torch.compile through all of its work for a GPU, up to loading the code that it wrote."""

import contextlib
import re
import tempfile
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch._inductor import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.scheduler import Scheduler
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_map_only
from torch.utils._triton import has_triton_package

needs_triton = pytest.mark.skipif(
    not (torch.version.cuda and has_triton_package()) or torch.__version__ < "2.14",
    reason="stands in for a GPU under the CUDA build of torch 2.14",
)
_SM = 90


class Compiled(NamedTuple):
    """A forward or a backward graph."""

    module: torch.fx.GraphModule  # after all of Inductor's passes
    code: str
    captured: list  # the signature of each part that becomes a CUDA graph
    outside: list  # the operations that run at every call
    refusal: str | None  # why nothing is captured


class OnHost(NamedTuple):
    """An argument that stays on the CPU."""

    tensor: torch.Tensor


class _Launched(Exception):
    pass


def _grad(outputs, inputs, grad_outputs, **_):
    """Autograd's engine asks the driver for streams. This one neither sums nor casts."""
    totals = {}

    def add(edges, grads):
        for (node, place, *_), grad in zip(edges, grads, strict=True):
            if node is not None and grad is not None:
                own = totals.setdefault(node, {})
                own[place] = own[place] + grad if place in own else grad

    add(map(get_gradient_edge, outputs), grad_outputs)
    while pending := [node for node in totals if node.next_functions]:
        node = max(pending, key=lambda node: node._sequence_nr())
        own = totals.pop(node)
        with torch.no_grad():
            grads = getattr(node, "apply", node)(*map(own.get, range(len(node._input_metadata))))
        grads = grads if isinstance(grads, tuple) else (grads,)
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        add(edges, [grad for grad in grads if grad is not None])
    return tuple(totals[get_gradient_edge(x).node][0] for x in inputs)


@contextlib.contextmanager
def _absent_gpu(folder, found):
    """`found` gets each graph's lowering, code and partitions."""
    parts, partition = [], Scheduler.graph_partition

    def graph_partition(scheduler):
        nodes, signatures = partition(scheduler)
        parts.extend(zip(nodes, signatures, strict=True))
        return nodes, signatures

    def launch(arguments):
        raise _Launched(*arguments)

    def compile_to_module(graph):
        code, path = graph.codegen()[0].value, Path(folder, f"{len(found)}.py")
        path.write_text(code)
        graph.cache_key, graph.cache_path, graph.cache_linemap = path.stem, str(path), []
        found.append((graph, code, parts[:]))
        parts.clear()
        runner = types.SimpleNamespace(partitions=[], recursively_apply_fns=lambda _: None)
        return types.SimpleNamespace(call=launch, runner=runner)

    properties = DeviceProperties("cuda", 0, 132, _SM, _SM // 10, 65536, 2048, 1024, 32)
    with (
        mock.patch.object(Scheduler, "graph_partition", graph_partition),
        mock.patch.object(GraphLowering, "compile_to_module", compile_to_module),
        mock.patch.object(DeviceProperties, "create", return_value=properties),
        # From torch 2.16 on, the kernels' sources would not be strings that ptx_of can find.
        mock.patch(
            "torch._inductor.codegen.wrapper.PythonWrapperCodegen.defines_triton_kernels_as_code",
            return_value=False,
            create=True,
        ),
        mock.patch.object(compile_fx, "cudagraphify", lambda function, *_, **__: function),
        mock.patch("torch.autograd.grad", _grad),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        mock.patch("torch.cuda.get_device_capability", return_value=divmod(_SM, 10)),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="absent"),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
    ):
        yield


def compile_for_gpu(function, *arguments, **options):
    """The graphs, and the first one's arguments. Tensors count as being on the GPU."""
    torch.compiler.reset()
    mode, reals, found = FakeTensorMode(), {}, []

    def stand_in(value):
        if not isinstance(value, torch.Tensor):
            return value.tensor if isinstance(value, OnHost) else value
        with mode:
            fake = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="cuda:0"
            )
        reals[id(fake)] = value.detach()
        return fake.requires_grad_(value.requires_grad)

    # Only round the back end, because Dynamo keeps tables of the functions that are replaced.
    def back_end(*args, real=torch._TorchCompileInductorWrapper.__call__, **kwargs):
        with _absent_gpu(folder, found):
            return real(*args, **kwargs)

    fakes = list(map(stand_in, arguments))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", back_end),
        pytest.raises(_Launched) as launched,
    ):
        torch.compile(function, fullgraph=True, **options)(*fakes)
    graphs = [
        Compiled(
            graph.module,
            code,
            [signature for _, signature in parts if not signature.skip_cudagraph],
            [x for nodes, signature in parts if signature.skip_cudagraph for x in nodes],
            graph.disable_cudagraphs_reason,
        )
        for graph, code, parts in found
    ]
    return graphs, [reals.get(id(x), x) for x in launched.value.args]


class _OnCpu(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        if target is torch.ops.aten.sqrt.default:  # unlike Triton's, it can be 1 ULP off
            return torch.ops.elemwise.sqrt.default(*args)
        if target is torch.ops.elemwise.fused.default:
            # With a dimension, a number is read from memory as it is on a GPU.
            weak = kwargs.get("weak", 0)
            args = [x[None] if weak >> i & 1 else x for i, x in enumerate(args[0])], args[1]
        return target(*args, **kwargs)


def run_on_cpu(graph, arguments):
    with torch.no_grad():
        return _OnCpu(graph.module).run(*arguments)


def ptx_of(graph):
    """Of all the graph's Triton kernels, with the options that Inductor gives them."""
    import triton
    from torch._inductor.codecache import PyCodeCache
    from triton.backends.compiler import GPUTarget

    texts = []
    for name, source in re.findall(
        r"async_compile\.triton\('(\w+)', '''(.*?)'''", graph.code, re.S
    ):
        with mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"):
            kernel = getattr(PyCodeCache.load(source), name)
        meta = kernel._create_compile_meta(kernel.configs[0])
        tree = triton.compiler.ASTSource(
            kernel.fn, meta["signature"], meta["constants"], meta["configs"][0]
        )
        options = kernel._create_compile_options(kernel.configs[0], meta)
        texts.append(triton.compile(tree, GPUTarget("cuda", _SM, 32), options).asm["ptx"])
    return "\n".join(texts)
