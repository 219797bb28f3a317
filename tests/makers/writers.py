"""Each quantizes a model with its format's own library, saves it in `folder`, and returns the
weights that the same library reads back, by module.
"""

import copy
import json
from types import SimpleNamespace

import safetensors.torch
import torch


def write_compressed(model, folder, preset, **changes):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for linear in _list_linears(model).values():
        weight, settings, overall = linear.weight.float(), scheme.weights, None
        if hasattr(linear, "weight_global_scale"):
            overall = generate_gparam(weight.min(), weight.max())
            linear.weight_global_scale.copy_(overall)
        tiles = _tile(weight, settings)
        low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
        scales, zeros = calculate_qparams(low, high, settings, overall)
        linear.weight_scale.copy_(scales.reshape(linear.weight_scale.shape))
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.copy_(zeros.reshape(linear.weight_zero_point.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _save(model, folder, model.state_dict())
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: linear.weight for name, linear in _list_linears(model).items()}


def write_fp8(model, folder, block, scale_fmt="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer, tensors, weights = SimpleNamespace(quantization_config=config), {}, {}
    for name, linear in _list_linears(model).items():
        own = Fp8Quantize(quantizer).convert({f"{name}.weight": [linear.weight]})
        weights[name] = Fp8Dequantize(quantizer)._dequantize_one(*own.values(), torch.float32)
        tensors |= own
    _save(model, folder, model.state_dict() | tensors, config.to_dict())
    return weights


def write_modelopt(model, folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    mtq.quantize(model, getattr(mtq, recipe), lambda own: own(torch.arange(100, 132)[None]))
    originals = {name: own.weight.clone() for name, own in _list_linears(model).items()}
    export_hf_checkpoint(model, export_dir=folder)
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    return {name: _read_modelopt(saved, name, weight.shape) for name, weight in originals.items()}


def _read_modelopt(saved, name, shape):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    codes, scale = saved[f"{name}.weight"], saved[f"{name}.weight_scale"]
    if (overall := saved.get(f"{name}.weight_scale_2")) is None:
        return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    tensor = NVFP4QTensor(shape, torch.float32, codes)
    return tensor.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})


def write_awq(model, folder, group_size):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings, weights = SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4), {}
    for name, linear in _list_linears(model.half()).items():
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
            settings, linear.weight
        )
        packed = WQLinear_GEMM.from_linear(
            linear, 4, group_size, False, scales.T.contiguous(), zeros.T.contiguous()
        )
        model.set_submodule(name, packed)
        weights[name] = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size
        ).T
    config = {"bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    _save(model, folder, model.state_dict(), {"quant_method": "awq", **config})
    return weights


def write_gptq(model, folder, **settings):
    """Rounds to the nearest level. With `desc_act`, columns are grouped by their size."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, weights = QuantizeConfig(**settings), {}
    for name, linear in _list_linears(model.half()).items():
        num_rows, num_columns = linear.weight.shape
        size = num_columns if config.group_size == -1 else config.group_size
        linear.weight[0].abs_()  # so that its zero points are 0, which the first format borrows for
        weight, order = linear.weight.float(), torch.arange(num_columns)
        if config.desc_act:
            order = weight.norm(dim=0).argsort()
        scales, zeros = [], []
        for columns in order.split(size):
            quantizer = Quantizer(config)
            quantizer.configure(perchannel=True)
            quantizer.find_params(weight[:, columns], weight=True)
            linear.weight[:, columns] = quantizer.quantize(weight[:, columns]).half()
            scales.append(quantizer.scale), zeros.append(quantizer.zero)
        packed = TorchLinear(
            config.bits, config.group_size, config.sym, config.desc_act, num_columns, num_rows
        )
        packed.pack_original(
            linear, torch.hstack(scales), torch.hstack(zeros), (order.argsort() // size).int()
        )
        weights[name] = copy.deepcopy(packed).float().dequantize_weight().T
        convert_gptq_v2_to_v1_format_module(packed, config)
        model.set_submodule(name, packed)
    _save(model, folder, model.state_dict(), config.to_dict())
    return weights


def _list_linears(model):
    is_wanted = lambda name: name.endswith("_proj")  # noqa: E731
    return {name: module for name, module in model.named_modules() if is_wanted(name)}


def _tile(weight, settings):
    """[band, row, group, column]: the weights that share a scale."""
    height, width = settings.block_structure or (1, settings.group_size or weight.shape[1])
    height = len(weight) if settings.strategy == "tensor" else height
    padded = torch.nn.functional.pad(
        weight, (0, -weight.shape[1] % width, 0, -len(weight) % height)
    )
    return padded.reshape(len(padded) // height, height, -1, width)


def _save(model, folder, tensors, quantization=None):
    config = model.config.to_dict() | (
        {"quantization_config": quantization} if quantization else {}
    )
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: own.contiguous() for name, own in tensors.items() if name != "lm_head.weight"}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
