"""te.linear_cross_entropy under checkpoints, compilers, export and DDP, and in real models."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.export import Dim
from torch.utils import checkpoint

import torch_elemwise as te
from benchmarks.measure import peak_bytes
from tests.support.linear_losses import assert_as_plain, head, outcome, plain, small_parts
from torch_elemwise._export import losses
from torch_elemwise._training.cross_entropy_ops import OP


@pytest.fixture(autouse=True)
def _in_small_parts():
    torch.compiler.reset()
    with small_parts():
        yield


class Tied(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table, self.norm = nn.Embedding(75, 32), nn.RMSNorm(32)
        self.loss, self.options = te.linear_cross_entropy, options

    def forward(self, tokens):
        hidden = self.norm(self.table(tokens)).tanh() * 0.3
        return self.loss(hidden[:, :-1], self.table.weight, tokens[:, 1:], **self.options)


def with_plain_twin(**options):
    ours = Tied(**options)
    theirs = copy.deepcopy(ours)
    theirs.loss = plain
    return ours, theirs


def assert_train_alike(ours, theirs, shape=(3, 14)):
    tokens, found = torch.randint(75, shape), []
    for model in (ours, theirs):
        model.zero_grad()
        loss = model(tokens)
        (loss.sum() * 0.5).backward()
        found.append([loss, *[p.grad for p in model.parameters()]])
    torch.testing.assert_close(*found)


def selective(policy):
    return functools.partial(
        checkpoint.create_selective_checkpoint_contexts, lambda *_, **__: policy
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "how",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": selective(checkpoint.CheckpointPolicy.MUST_SAVE)},
    ],
    ids=["reentrant", "hooks", "selective"],
)
def test_checkpoints(how, reduction):
    ours, theirs = with_plain_twin(reduction=reduction)

    def loss(*args, **options):
        return checkpoint.checkpoint(
            lambda *x: te.linear_cross_entropy(*x, **options), *args, **how
        )

    ours.loss = loss
    assert_train_alike(ours, theirs)


def test_nested_checkpoints_and_offloading():
    def wrapped(function):
        return functools.partial(checkpoint.checkpoint, function, use_reentrant=False)

    assert_as_plain(*head(), function=wrapped(wrapped(te.linear_cross_entropy)))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_as_plain(*head())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_compiled_graph_serves_all_sizes(reduction):
    ours, theirs = with_plain_twin(reduction=reduction, softcap=8.0, label_smoothing=0.1)
    compiled = torch.compile(ours, backend="elemwise", fullgraph=True, dynamic=True)
    assert_train_alike(compiled, theirs)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((2, 5), (7, 40)):
            assert_train_alike(compiled, theirs, shape)


def test_inductor_gives_the_same_and_holds_no_logits():
    compiled = torch.compile(te.linear_cross_entropy, fullgraph=True)
    x, matrix, _, target = head((256,), 8, 512)
    assert_as_plain(x, matrix, None, target, function=compiled)
    assert peak_bytes(lambda: outcome(compiled, x, matrix, None, target)) < 256 * 512 * 4 / 2


def test_compiled_under_autocast_and_a_checkpoint():
    def loss(*args, **kwargs):
        return checkpoint.checkpoint(te.linear_cross_entropy, *args, use_reentrant=False, **kwargs)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    x, matrix, bias, target = head()
    arguments = x.detach().bfloat16().requires_grad_(), matrix, bias, target
    found, expected = (outcome(f, *arguments, autocast=torch.bfloat16) for f in (compiled, loss))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert compiled(arguments[0], matrix, target, linear_bias=bias) == expected[0]


@pytest.mark.parametrize(
    ("dtype", "reduction"), [(torch.float32, "mean"), (torch.bfloat16, "none")]
)
def test_the_op_meets_pytorchs_rules(dtype, reduction):
    x, matrix, bias, target = head((3, 7), dtype=dtype)
    matrix = matrix.detach().t().contiguous().t().requires_grad_()
    torch.library.opcheck(OP, (x, matrix, target, bias, None, reduction, -100, 0.1, None, None))


def test_export_stores_the_public_op_alone():
    ours, theirs = with_plain_twin(softcap=8.0, weight=torch.rand(75), reduction="none")
    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    exported = torch.export.export(ours, (torch.randint(75, (3, 14)),), dynamic_shapes=shapes)
    torch.export.save(exported.run_decompositions(), file := io.BytesIO())
    loaded, decomposed = torch.export.load(file), te.decompose(exported)
    assert [x.target for x in loaded.graph.nodes if "elemwise" in str(x.target)] == [OP]
    assert "elemwise" not in decomposed.graph_module.code
    for module in (loaded.module(), decomposed.module(), te.optimize(exported)[0]):
        assert_train_alike(module, theirs, (4, 11))
    assert "no layer for this loss" in str(te.tensorrt_support(exported))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_decomposition(reduction):
    x, matrix, bias, target = head((3, 7))
    for weight, smoothing, autocast in ((None, 0.0, torch.bfloat16), (torch.rand(75), 0.1, None)):
        arguments = x, matrix, target, bias, weight, reduction, -100, smoothing, None, autocast
        torch.testing.assert_close(losses.linear_cross_entropy(*arguments), OP(*arguments))


def test_in_an_accelerated_model():
    ours, theirs = with_plain_twin()
    te.accelerate(ours)
    for _ in range(3):
        assert_train_alike(ours, theirs)


def test_in_a_fused_function():
    ours, theirs = with_plain_twin()
    with pytest.raises(NotImplementedError, match=r"(?s)te.linear_cross_entropy.*fallback=True"):
        te.fuse(ours)(torch.randint(75, (3, 14)))
    fused = te.fuse(ours, fallback=True)
    for _ in range(3):
        assert_train_alike(fused, theirs)


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_ddp_sees_each_gradient_even_if_all_targets_are_ignored():
    ours, theirs = with_plain_twin(ignore_index=0)
    wrapped = nn.parallel.DistributedDataParallel(ours, gradient_as_bucket_view=True)
    assert_train_alike(wrapped, theirs)
    ours.zero_grad()
    wrapped(torch.zeros(2, 5, dtype=torch.int64)).backward()
    assert not any(p.grad.any() for p in ours.parameters())
    assert_train_alike(wrapped, theirs)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_dtensor_is_refused(mode):
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    x, matrix, _, target = head()
    matrix = distribute_tensor(matrix, init_device_mesh("cpu", (1,)))
    with mode(), pytest.raises(RuntimeError, match=r"linear_cross_entropy.*DTensor"):
        te.linear_cross_entropy(x, matrix, target)


def test_the_head_of_a_model_from_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=201, **sizes)).eval()
    tokens = torch.randint(201, (3, 20))
    labels = tokens.masked_fill(torch.arange(20) < 6, -100)
    hidden = model.transformer(tokens).last_hidden_state
    ours = te.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, labels[:, 1:])
    found, expected = (
        [loss, *torch.autograd.grad(loss, list(model.parameters()))]
        for loss in (ours, model(tokens, labels=labels).loss)
    )
    torch.testing.assert_close(found, expected)
