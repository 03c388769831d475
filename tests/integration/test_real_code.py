"""Other people's activations, norms and losses. Each is right under te.fuse, or is refused.

Every one is right under te.optimize.
"""

import copy
import importlib
import inspect

import pytest
import torch
from torch import nn

import torch_elemwise as te
from tests.support.graphs import Of


def module_named(name):
    pytest.importorskip(name.partition(".")[0])
    return importlib.import_module(name)


def image(seed):
    values = torch.randn(2, 4, 4, 4, generator=torch.Generator().manual_seed(seed)) * 3
    return torch.where(values.abs() < 1, values * 6, values).round() / 2  # many lie on kinks


def boxes(seed):
    corner = image(seed).view(-1, 4)[:, :2]
    return torch.cat([corner, corner + 1 + image(seed + 1).view(-1, 4)[:, :2].abs()], 1)


def defined_in(name, kind):
    found = vars(module_named(name)).items()
    return [(key, x) for key, x in found if kind(x) and getattr(x, "__module__", "") == name]


def transformers_activations():
    activations = module_named("transformers.activations")
    for name in activations.ACT2CLS:
        yield name, activations.ACT2FN[name].float(), [image(0)]


def transformers_norms_and_losses():
    for path in (
        "llama.LlamaRMSNorm",
        "gemma.GemmaRMSNorm",
        "t5.T5LayerNorm",
        "olmo.OlmoLayerNorm",
    ):
        family, name = path.split(".")
        source = module_named(f"transformers.models.{family}.modeling_{family}")
        yield name, getattr(source, name)(4), [image(0)]
    dino = module_named("transformers.models.deformable_detr.modeling_deformable_detr")
    yield "inverse_sigmoid", dino.inverse_sigmoid, [image(0) / 4]
    bloom = module_named("transformers.models.bloom.modeling_bloom")
    yield "bloom_gelu_forward", bloom.bloom_gelu_forward, [image(0)]
    yield "BloomGelu", bloom.BloomGelu(), [image(0)]
    losses = module_named("transformers.loss.loss_for_object_detection")
    for loss in (losses.dice_loss, losses.sigmoid_focal_loss):
        yield loss.__name__, loss, [image(0).flatten(1), image(1).flatten(1).sigmoid(), 3]


def timm_activations():
    for path in ("timm.layers.activations", "timm.layers.activations_me"):
        for name, function in defined_in(path, inspect.isfunction):
            yield name, function, [image(0), image(1)][: 1 + name.endswith("_bwd")]
        for name, kind in defined_in(
            path, lambda x: inspect.isclass(x) and issubclass(x, nn.Module)
        ):
            yield name, kind(), [image(0)]


def timm_norms_and_losses():
    layers, losses = module_named("timm.layers"), module_named("timm.loss")
    for name in ("LayerScale", "LayerScale2d", "LayerNorm2d", "RmsNorm2d"):
        yield name, getattr(layers, name)(4), [image(0)]
    yield "GlobalResponseNorm", module_named("timm.layers.grn").GlobalResponseNorm(4), [image(0)]
    yield "DropPath", layers.DropPath(0.5).eval(), [image(0)]
    starred = module_named("timm.models.metaformer")
    for module in (starred.StarReLU(), starred.SquaredReLU(), starred.Scale(4, use_nchw=False)):
        yield type(module).__name__, module, [image(0)]
    for name in ("AsymmetricLossMultiLabel", "BinaryCrossEntropy", "SoftTargetCrossEntropy"):
        yield name, getattr(losses, name)(), [image(0).flatten(1), image(1).flatten(1).sigmoid()]


def torchvision_helpers():
    ops = module_named("torchvision.ops")
    colours = module_named("torchvision.transforms._functional_tensor")
    yield "sigmoid_focal_loss", ops.sigmoid_focal_loss, [image(0), image(1).sigmoid()]
    for loss in (
        ops.generalized_box_iou_loss,
        ops.distance_box_iou_loss,
        ops.complete_box_iou_loss,
    ):
        yield loss.__name__, loss, [boxes(0), boxes(2)]
    yield "FrozenBatchNorm2d", ops.FrozenBatchNorm2d(4), [image(0)]
    picture = image(0)[:, :3] / 4 + 0.5
    for given in (picture, (picture.clamp(0, 1) * 255).byte()):
        yield "blend", colours._blend, [given, given.flip(0), 1.5]
        yield "adjust_brightness", colours.adjust_brightness, [given, 1.25]
        yield "invert", colours.invert, [given]
        yield "solarize", colours.solarize, [given, 0.5]
        yield "to float", colours.convert_image_dtype, [given, torch.float64]
    yield "to bytes", colours.convert_image_dtype, [picture.clamp(0, 1), torch.uint8]


def rotary_embeddings():
    q, k, cos, sin = image(0), image(1)[:, :2], image(2)[:, 0].cos(), image(2)[:, 0].sin()
    for family in ("llama", "cohere", "gpt_neox", "glm", "qwen2"):
        source = module_named(f"transformers.models.{family}.modeling_{family}")
        apply = source.apply_rotary_pos_emb
        yield family, lambda *given, f=apply: torch.cat(f(*given), 1), [q, k, cos, sin]
    gptj = module_named("transformers.models.gptj.modeling_gptj")
    yield "gptj", gptj.apply_rotary_pos_emb, [q, sin[..., :2], cos[..., :2]]
    llama = module_named("transformers.models.llama.modeling_llama")
    yield "repeat_kv", llama.repeat_kv, [k, 3]
    layers = module_named("timm.layers.pos_embed_sincos")
    yield "apply_rot_embed", layers.apply_rot_embed, [q, sin[0], cos[0]]
    yield "apply_rot_embed_cat", layers.apply_rot_embed_cat, [q, torch.cat([sin[0], cos[0]], -1)]


def box_and_image_helpers():
    convert = module_named("torchvision.ops").box_convert
    for formats in (("xyxy", "cxcywh"), ("cxcywh", "xyxy"), ("xywh", "xyxy")):
        yield "box_convert", convert, [boxes(0), *formats]
    helpers = module_named("torchvision.ops.boxes")
    yield "box_iou", helpers.box_iou, [boxes(0), boxes(2)]
    yield "clip_boxes_to_image", helpers.clip_boxes_to_image, [boxes(0), (3, 2)]
    colours = module_named("torchvision.transforms._functional_tensor")
    yield "rgb_to_grayscale", colours.rgb_to_grayscale, [image(0)[:, :3]]
    yield (
        "channel_shuffle",
        module_named("torchvision.models.shufflenetv2").channel_shuffle,
        [image(0), 2],
    )
    yield "SpaceToDepth", module_named("timm.layers").SpaceToDepth(), [image(0)]


def outcome(run, parameters, arguments, wants_gradients):
    given = [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]
    leaves = [x for x in (given[0], *parameters) if x.is_floating_point() and wants_gradients]
    with torch.set_grad_enabled(wants_gradients):
        result = run(*[given[0].requires_grad_(bool(leaves)), *given[1:]])
    if not (leaves and result.requires_grad):
        return result.detach(), ()
    return result.detach(), torch.autograd.grad(result.sum(), leaves, materialize_grads=True)


# With the number that fuse today, in inference.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("cases", "least"),
    [
        (transformers_activations, 21),
        (transformers_norms_and_losses, 3),
        (timm_activations, 40),
        (timm_norms_and_losses, 6),
        (torchvision_helpers, 12),
        (rotary_embeddings, 9),
        (box_and_image_helpers, 8),
    ],
)
def test_each_is_right_or_refused(cases, least):
    fusing = []
    for name, function, arguments in cases():
        parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
        fused = te.fuse(function)
        model = copy.deepcopy(function) if isinstance(function, nn.Module) else Of(function)
        tensors = tuple(x for x in arguments if isinstance(x, torch.Tensor))
        rest = arguments[len(tensors) :]
        model = Of(lambda *given, f=function, rest=rest: f(*given, *rest)) if rest else model
        exported = torch.export.export(model, tensors)
        modules = te.optimize(exported)[0], exported.module()
        for wants_gradients in (False, True):
            found, expected = (
                outcome(x, x.parameters(), tensors, wants_gradients) for x in modules
            )
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, msg=name)
            expected = outcome(function, parameters, arguments, wants_gradients)
            try:
                found = outcome(fused, parameters, arguments, wants_gradients)
            except NotImplementedError as error:
                print(name, wants_gradients, str(error).partition("\n")[0])
                if not str(error).startswith("te.fuse cannot fuse"):
                    raise
                continue
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, msg=name)
            fusing += [] if wants_gradients else [name]
    print(cases.__name__, len(fusing), "of", len(list(cases())))
    assert len(fusing) >= least
