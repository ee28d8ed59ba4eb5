"""Reads exports with whichever transformers, vLLM or SGLang comes first on the path. It imports nothing of midtrain.

`python read_exports.py MODE REQUESTS ANSWERS` pickles one answer for each request: what the reader computed, or the
text of its error. MODE is `transformers`, `vllm` or `sglang`.

The servers need a GPU and a torch of their own. So only their code for configs, attention layers and RoPE is real
here, and every other module of theirs, or that only they need, is a `Blank`.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import pickle
import sys
import types
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

REAL_MODULES = (
    *("vllm.transformers_utils.config", "vllm.config.utils", "vllm.model_executor.layers.rotary_embedding"),
    *(f"vllm.model_executor.models.{name}" for name in ("llama", "mistral", "olmo2", "qwen2", "qwen3", "gpt_neox")),
    *(f"vllm.model_executor.models.{name}" for name in ("olmoe", "qwen3_moe", "transformers.utils")),
    *("vllm.model_executor.models.olmo_hybrid", "vllm.transformers_utils.configs.olmo_hybrid"),
    *("sglang.srt.configs.olmo3", "sglang.srt.hf_transformers.common", "sglang.srt.layers.rotary_embedding"),
    *(f"sglang.srt.models.{name}" for name in ("llama", "olmo2", "qwen2", "qwen3", "olmoe", "qwen3_moe")),
)
SGLANG_MOE_CLASSES = {
    "olmoe": ("OlmoeDecoderLayer", "OlmoeMoE"),
    "qwen3_moe": ("Qwen3MoeDecoderLayer", "Qwen3MoeSparseMoeBlock"),
}
BLANK_PACKAGES = ("vllm", "sglang", "sgl_kernel", "einops")


class BlankType(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return blank(name)

    def __call__(cls, *arguments, **options):
        is_decorating = len(arguments) == 1 and isinstance(arguments[0], type | types.FunctionType)
        return arguments[0] if is_decorating and "is_blank" in vars(cls) else super().__call__(*arguments, **options)

    def __getitem__(cls, _):
        return cls

    def __iter__(cls):
        return iter(())

    def __bool__(cls):
        return "is_blank" not in vars(cls)


def blank(name):
    """Returns a class that does nothing and is false, whether it is called, used as a decorator or looked into."""
    methods = {
        "__init__": lambda *_, **__: None,
        "__call__": lambda self, first=None, *_, **__: first,
        "__getattr__": lambda self, name: blank(name),
        "__bool__": lambda self: False,
    }
    return BlankType(name, (), methods | {"is_blank": True})


class Operation(torch.nn.Module):
    """Stands in for the servers' base class of operations that choose a kernel."""

    def __init__(self, *_, **__):
        super().__init__()

    register = staticmethod(lambda *_, **__: lambda cls: cls)
    enabled = staticmethod(lambda: False)


class BlankModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the servers' other modules as blank ones, which have the `given` names and a `blank` for any other."""

    def __init__(self, given):
        self.given = given

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] not in BLANK_PACKAGES or any(f"{name}.".startswith(f"{real}.") for real in REAL_MODULES):
            return None
        real_spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = list((real_spec and real_spec.submodule_search_locations) or [])
        return spec

    def exec_module(self, module):
        def look_up(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return self.given[name] if name in self.given else blank(name)

        module.__getattr__ = look_up


def cos_sin_of(rope, head_dim, length):
    """Returns [length, rotary_dim]: the cosines and then the sines by which a server's RoPE module rotates."""
    if hasattr(rope, "cos_sin_cache"):
        return rope.cos_sin_cache[torch.arange(length)]
    # LongRoPE chooses between two tables as it rotates.
    probe = torch.zeros(length, head_dim)
    probe[:, : rope.rotary_dim // 2] = 1
    return rope(torch.arange(length), probe, probe.clone())[0][:, : rope.rotary_dim]


def attention_cos_sin(attention, config, length):
    head_dim = attention.head_size if config.model_type == "gpt_neox" else attention.head_dim
    assert getattr(config, "head_dim", head_dim) == head_dim, "The weights would not fit."
    return cos_sin_of(attention.rotary_emb, head_dim, length)


def cos_sin_given_to_layers(model, length):
    """Returns each layer's rotations in a model of transformers, which a server runs if it has none of its own."""
    given = []
    for layer in model.layers:
        layer.register_forward_pre_hook(
            lambda _, __, inputs: given.append(inputs["position_embeddings"]), with_kwargs=True
        )
    model(torch.zeros(1, length, dtype=torch.long), use_cache=False)
    return [torch.cat([table[0].chunk(2, dim=1)[0] for table in cos_sin], dim=1) for cos_sin in given]


def in_transformers():
    def read(folder, documents=(), texts=(), **_):
        if texts:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            return [dict(tokenizer(text)) for text in texts], tokenizer.eos_token_id
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        return [model(torch.tensor([document])).logits[0] for document in documents]

    return read


def in_vllm():
    engine = blank("VllmConfig")()
    engine.quant_config = None
    given = {
        "CustomOp": Operation,
        "get_current_vllm_config": lambda: engine,
        "get_tensor_model_parallel_world_size": lambda: 1,
        "extract_layer_index": lambda prefix: int(prefix.split(".")[0]),
    }
    sys.meta_path.insert(0, BlankModules(given))
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
    from vllm.model_executor.models.llama import LlamaDecoderLayer
    from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer
    from vllm.transformers_utils.config import patch_rope_parameters

    is_old = importlib.metadata.version("vllm").startswith("0.19")
    own_families = {"llama", "mistral", "qwen3", "qwen3_moe"}
    if is_old:
        own_families |= {"olmo2", "olmo3", "qwen2", "phi3", "gpt_neox", "olmoe"}

    def through_transformers(config, length):
        model = transformers.AutoModel.from_config(config)
        if not is_old:
            from vllm.model_executor.models.transformers.utils import maybe_disable_dynamic_rope_update

            maybe_disable_dynamic_rope_update(model, engine)
        return cos_sin_given_to_layers(model, length)

    def attention(config, layer):
        def models(name):
            return importlib.import_module(f"vllm.model_executor.models.{name}")

        match config.model_type:
            case "llama" | "phi3":
                return LlamaDecoderLayer(vllm_config=engine, prefix=f"{layer}").self_attn
            case "mistral":
                return models("mistral").MistralDecoderLayer(vllm_config=engine, prefix=f"{layer}").self_attn
            case "qwen2":
                return models("qwen2").Qwen2DecoderLayer(config, prefix=f"{layer}").self_attn
            case "qwen3":
                return Qwen3DecoderLayer(config, prefix=f"{layer}").self_attn
            case "olmoe":
                return models("olmoe").OlmoeAttention(vllm_config=engine, prefix=f"{layer}")
            case "qwen3_moe":
                with mock.patch.object(models("qwen3_moe"), "Qwen3MoeSparseMoeBlock", blank("experts")):
                    return models("qwen3_moe").Qwen3MoeDecoderLayer(engine, prefix=f"{layer}").self_attn
            case "gpt_neox":
                return models("gpt_neox").GPTNeoXAttention(config, prefix=f"{layer}")
        return models("olmo2").Olmo2Attention(vllm_config=engine, prefix=f"{layer}")

    def in_olmo_hybrid(config, length):
        """Returns the rotations of only those layers that have RoPE."""
        from vllm.model_executor.models.olmo_hybrid import OlmoHybridAttention

        attention = OlmoHybridAttention(vllm_config=engine, prefix="0")
        assert attention.head_dim == config.head_dim, "The weights would not fit."
        rotations = [] if attention.rotary_emb is None else [attention_cos_sin(attention, config, length)]
        return rotations * config.layer_types.count("full_attention")

    def read_config(folder):
        if is_old and transformers.PretrainedConfig.get_config_dict(folder)[0]["model_type"] == "olmo_hybrid":
            from vllm.transformers_utils.configs.olmo_hybrid import OlmoHybridConfig

            return OlmoHybridConfig.from_pretrained(folder)
        return transformers.AutoConfig.from_pretrained(folder)

    def read_at(folder, length):
        config = read_config(folder)
        patch_rope_parameters(config)
        engine.model_config = SimpleNamespace(hf_config=config, hf_text_config=config, max_model_len=length)
        _ROPE_DICT.clear()
        if config.model_type == "olmo_hybrid":
            return in_olmo_hybrid(config, length)
        if config.model_type not in own_families:
            return through_transformers(config, length)
        return [attention_cos_sin(attention(config, n), config, length) for n in range(config.num_hidden_layers)]

    return lambda folder, lengths, **_: [read_at(folder, length) for length in lengths]


def in_sglang():
    parallel = SimpleNamespace(tp_size=1, tp_rank=0, attn_tp_size=1, attn_tp_rank=0)
    given = {"BaseFusedOp": Operation, "get_parallel": lambda: parallel}
    given |= {"publish_role": lambda: None, "append_stages": lambda *stages: stages}
    sys.meta_path.insert(0, BlankModules(given))
    torch.compile = blank("compile")
    from sglang.srt.configs.olmo3 import Olmo3Config
    from sglang.srt.hf_transformers.common import get_rope_config

    given["get_rope_config"] = get_rope_config
    from sglang.srt.models.llama import LlamaDecoderLayer
    from sglang.srt.models.olmo2 import Olmo2Attention
    from sglang.srt.models.qwen2 import Qwen2DecoderLayer
    from sglang.srt.models.qwen3 import Qwen3DecoderLayer

    def attention(config, layer):
        if names := SGLANG_MOE_CLASSES.get(config.model_type):
            module = importlib.import_module(f"sglang.srt.models.{config.model_type}")
            layer_class, experts_class = names
            with mock.patch.object(module, experts_class, blank("experts")):
                return getattr(module, layer_class)(config, layer).self_attn
        layer_classes = dict.fromkeys(("llama", "mistral", "phi3"), LlamaDecoderLayer)
        layer_class = (layer_classes | {"qwen2": Qwen2DecoderLayer, "qwen3": Qwen3DecoderLayer}).get(config.model_type)
        return layer_class(config, layer).self_attn if layer_class else Olmo2Attention(config, layer)

    def read(folder, lengths, **_):
        config = transformers.AutoConfig.from_pretrained(folder)
        if config.model_type == "olmo3":
            config = Olmo3Config.from_pretrained(folder)
        if config.model_type in ("smollm3", "gpt_neox"):
            return [cos_sin_given_to_layers(transformers.AutoModel.from_config(config), length) for length in lengths]
        layers = [attention(config, layer) for layer in range(config.num_hidden_layers)]
        return [[attention_cos_sin(layer, config, length) for layer in layers] for length in lengths]

    return read


@torch.no_grad()
def main(mode, requests_path, answers_path):
    read = {"transformers": in_transformers, "vllm": in_vllm, "sglang": in_sglang}[mode]()
    answers = {"version": transformers.__version__}
    for name, request in pickle.loads(Path(requests_path).read_bytes()).items():
        try:
            answers[name] = read(**request)
        except Exception as error:
            answers[name] = repr(error)
    Path(answers_path).write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
